// tessera-soak COUNT: so many collectives of all kinds, sizes and groups, each checked. It fails if
// a rank's memory grows after the first tenth.

#include <fstream>
#include <iostream>
#include <random>

#include <malloc.h>
#include <unistd.h>

#include "tessera/launch/launch.h"

using namespace tessera;

namespace {

/// Without the allocator's cache, which fills up to its bound as rare sizes come along.
int64_t resident_bytes() {
  release_cached_memory();
  malloc_trim(0);
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

struct Pending {
  Work work;
  /// Of the result's first and last elements.
  float value = 0;

  void check() {
    const Tensor result = work.wait();
    if (!result.defined() || result.numel() == 0) return;
    if (result.data<float>()[0] != value || result.data<float>()[result.numel() - 1] != value) {
      throw Error("a result is wrong");
    }
  }
};

/// All ranks draw the same.
Pending start_one(const Communicator& group, std::mt19937& random) {
  const int size = group.size();
  const int64_t most = random() % 64 == 0 ? 100000 : 300;
  const auto value = static_cast<float>(random() % 1000);
  const int root = static_cast<int>(random() % size);
  const Tensor x = Tensor::full({static_cast<int64_t>(random() % most)}, value);
  const float sum = value * static_cast<float>(size);
  switch (random() % 8) {
    case 0:
      return {group.all_reduce(x), sum};
    case 1:
      return {group.reduce_scatter(x), sum};
    case 2:
      return {group.all_gather(x), value};
    case 3:
      return {group.all_to_all(x), value};
    case 4:
      return {group.broadcast(x, root), value};
    case 5:
      return {group.reduce(x, root, ReduceOp::max), value};
    case 6:
      return {group.barrier()};
    default:
      const int peer = group.rank() ^ 1;
      return {
          group.rank() % 2 == 0 ? group.send(x, peer) : group.receive(x.shape(), x.dtype(), peer),
          value};
  }
}

void soak(World& world, int64_t count) {
  if (world.size() % 2 != 0) throw Error("the soak needs an even number of ranks");
  const int even = world.rank() / 2 * 2;
  const Communicator groups[] = {world.communicator(), world.group({even + 1, even})};
  std::mt19937 random(1);
  std::vector<Pending> in_flight(4);
  int64_t baseline = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (i == count / 10) baseline = resident_bytes();
    Pending& slot = in_flight[random() % in_flight.size()];
    slot.check();
    slot = start_one(groups[random() % 2], random);
  }
  for (Pending& pending : in_flight) pending.check();
  if (memory_stats().cached_bytes > 2 * memory_stats().peak_bytes + (int64_t{17} << 20))
    throw Error("the cache is past its bound");
  const int64_t last = resident_bytes();
  std::cout << "rank " << world.rank() << ": " << baseline / 1024 << " KiB resident after a tenth, "
            << last / 1024 << " KiB at the end\n";
  // A rank may still touch new pages of the host's segment. In a million, 3 bytes each would be
  // more.
  if (last > baseline + (int64_t{2} << 20)) throw Error("memory has grown");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  return launch(argc, argv, [&](World& world) { soak(world, std::stoll(argv[1])); });
}
