// What the machine can do. All ranks run each at once, since they share its memory.

#include <atomic>
#include <cstring>
#include <thread>

#include "tessera/tessera.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {
namespace {

/// Makes the compiler believe that the memory is read and written here.
void keep(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

/// One word of each cache line, in four streams that are prefetched.
Result read(const Bench& bench) {
  constexpr int64_t kWords = int64_t{32} << 20;
  constexpr int64_t kWordsAhead = 128;
  const Tensor memory = Tensor::full({kWords}, 1, DType::int64);
  const auto* words = memory.data<int64_t>();
  const auto pass = [&] {
    int64_t total = 0;
    for (int64_t i = 0; i < kWords / 4; i += 8) {
      for (int64_t stream = 0; stream < 4; ++stream) {
        const int64_t* word = words + stream * (kWords / 4 - 520) + i;
        __builtin_prefetch(word + kWordsAhead);
        total += *word;
      }
    }
    keep(&total);
  };
  return {bench.median_seconds(pass), static_cast<double>(memory.nbytes() * bench.world.size())};
}

/// The work counts each byte twice, as read and as written.
Result copy(const Bench& bench) {
  const Tensor from = Tensor::full({1024, 2048}, 1.0);
  Tensor to = from.clone();
  const auto pass = [&] {
    std::memcpy(to.mutable_bytes(), from.bytes(), from.nbytes());
    keep(to.bytes());
  };
  return {bench.median_seconds(pass, 5),
          static_cast<double>(2 * from.nbytes() * bench.world.size())};
}

/// A rank's share of `dispatch` without a library: allocate, add, free.
Result bare_addition(const Bench& bench) {
  const std::vector<float> a(32, 1);
  const auto add = [&] {
    std::vector<float> sum(a.size());
    keep(a.data());
    for (size_t i = 0; i < a.size(); ++i) sum[i] = a[i] + a[i];
    keep(sum.data());
  };
  return {bench.median_seconds(add, 2000)};
}

/// Two spinning threads swap 4 KiB. It needs one process with two cores.
Result swap(const Bench& bench) {
  if (available_cores() < 2) throw Error("floor_swap needs two cores; run it without a launcher");
  constexpr int kSwaps = 5000;
  struct alignas(64) Side {
    float slots[2][1024] = {};
    std::atomic<int> posted = 0;
  };
  const auto swaps = [] {
    Side sides[2];
    const auto run = [&](int own) {
      float values[1024] = {};
      for (int turn = 1; turn <= kSwaps; ++turn) {
        std::memcpy(sides[own].slots[turn % 2], values, sizeof values);
        sides[own].posted.store(turn, std::memory_order_release);
        while (sides[1 - own].posted.load(std::memory_order_acquire) < turn) continue;
        std::memcpy(values, sides[1 - own].slots[turn % 2], sizeof values);
        keep(values);
      }
    };
    const std::jthread other(run, 1);
    run(0);
  };
  return {bench.median_seconds(swaps) / kSwaps};
}

}  // namespace

Workloads floor_workloads() {
  return {{"floor_fma", multiply_adds},
          {"floor_read", read},
          {"floor_memcpy", copy},
          {"floor_dispatch", bare_addition},
          {"floor_swap", swap}};
}

}  // namespace tessera::benchmarks
