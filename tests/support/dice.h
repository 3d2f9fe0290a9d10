#pragma once

#include <cstdint>
#include <random>
#include <utility>
#include <vector>

namespace tessera::testing {

/// Draws that are the same on every rank and with every standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  /// One of 0, 1, ..., count - 1.
  int below(int64_t count) { return static_cast<int>(engine_() % count); }
  bool one_in(int count) { return below(count) == 0; }
  /// A divisor of `value`, which is positive.
  int64_t divisor(int64_t value);
  /// `parts` counts of 0 or more that add up to `total`.
  std::vector<int64_t> divide(int64_t total, int64_t parts);
  /// 0, 1, ..., count - 1 in any order.
  std::vector<int> permutation(int count);

  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[below(std::ssize(choices))];
  }

 private:
  std::mt19937_64 engine_;
};

/// How many seeds a property test tries: `usual`, times `TESSERA_TEST_EFFORT` if that is set.
int seed_count(int usual);

}  // namespace tessera::testing
