// More data in flight than a host's shared segment holds.

#include <numeric>
#include <random>

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

constexpr int64_t kMost = 1 << 20;

/// `factor` * (0, 1, 2, ...)
Tensor ramp(int factor) {
  Tensor x = Tensor::empty({kMost}, DType::int32);
  auto* values = x.mutable_data<int32_t>();
  for (int32_t i = 0; i < kMost; ++i) values[i] = factor * i;
  return x;
}

/// Starts collectives of drawn kinds and sizes, all before it waits for the first.
class Load {
 public:
  explicit Load(Communicator group)
      : group_(std::move(group)),
        unit_(ramp(1)),
        term_(ramp(group_.rank() + 1)),
        sum_(ramp(group_.size() * (group_.size() + 1) / 2)) {}

  void all_reduce(int64_t count) {
    expect(group_.all_reduce(term_.narrow(0, 0, count)), sum_.narrow(0, 0, count));
  }

  void start_any(std::mt19937& random) {
    const int size = group_.size();
    const int64_t count = kMost - static_cast<int64_t>(random() % (kMost / 2));
    const auto root = static_cast<int>(random() % size);
    // Nothing for the root, and what it would have had for the next.
    Communicator::Rows rows(size, count / size);
    rows[(root + 1) % size] += std::exchange(rows[root], 0) + count % size;
    const int64_t first = std::accumulate(rows.begin(), rows.begin() + group_.rank(), int64_t{0});
    const auto share = [&](const Tensor& x) { return x.narrow(0, first, rows[group_.rank()]); };
    const Tensor term = term_.narrow(0, 0, count);
    const Tensor unit = unit_.narrow(0, 0, count);
    switch (random() % 5) {
      case 0:
        return all_reduce(count);
      case 1:
        return expect(group_.reduce_scatter(term, ReduceOp::sum, rows), share(sum_));
      case 2:
        return expect(group_.all_gather(share(unit), rows), unit);
      case 3:
        return expect(group_.broadcast(unit, root), unit);
      default:
        return expect(group_.reduce(term, root),
                      group_.rank() == root ? sum_.narrow(0, 0, count) : Tensor());
    }
  }

  /// The latest first.
  void check() {
    for (; !started_.empty(); started_.pop_back()) {
      const Tensor got = started_.back().first.wait();
      const Tensor& wanted = started_.back().second;
      if (wanted.defined()) CHECK(identical(got, wanted));
    }
  }

 private:
  void expect(Work work, const Tensor& wanted) { started_.emplace_back(std::move(work), wanted); }

  Communicator group_;
  Tensor unit_;
  Tensor term_;
  Tensor sum_;
  std::vector<std::pair<Work, Tensor>> started_;
};

RANKS_TEST("large collectives end and are right, however many are under way") {
  on_ranks({2, 4, 9}, [](World& world) {
    Load load(world.communicator());
    for (const int count : {1, 40 / world.size()}) {
      for (int i = 0; i < count; ++i) load.all_reduce(kMost);
      load.check();
    }
    std::mt19937 random(world.size());
    for (int round = 0; round < 2; ++round) {
      for (int i = 0; i < 10; ++i) load.start_any(random);
      load.check();
    }
  });
}

}  // namespace
}  // namespace tessera::testing
