#pragma once

#include <numbers>

#include <Random123/philox.h>

#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::cpu {

/// The values of one draw by global index. Elements 2i and 2i + 1 share the Philox block with the
/// counter (i, draw) and the key (seed), and have 64 of its bits each.
class Draw {
 public:
  Draw(const Distribution& distribution, GeneratorState state, DType dtype)
      : distribution_(distribution), state_(state), digits_(significant_bits(dtype)) {}

  double real(int64_t index) {
    seek(index);
    const double a = distribution_.a.real();
    const double b = distribution_.b.real();
    if (distribution_.kind == Distribution::Kind::normal) return a + b * normals_[index % 2];
    // No more bits than the dtype holds, or rounding could reach the upper end.
    return a + (b - a) * fraction(bits_[index % 2], digits_);
  }

  int64_t integer(int64_t index) {
    seek(index);
    const uint64_t bits = bits_[index % 2];
    if (distribution_.kind == Distribution::Kind::bernoulli) {
      return fraction(bits, 53) < distribution_.a.real();
    }
    const auto low = static_cast<uint64_t>(distribution_.a.integer());
    return static_cast<int64_t>(low +
                                bits % (static_cast<uint64_t>(distribution_.b.integer()) - low));
  }

 private:
  static int significant_bits(DType dtype) {
    if (dtype == DType::bfloat16) return 8;
    if (dtype == DType::float16) return 11;
    return dtype == DType::float32 ? 24 : 53;
  }

  static double fraction(uint64_t bits, int digits) {
    return static_cast<double>(bits >> (64 - digits)) / static_cast<double>(uint64_t{1} << digits);
  }

  void seek(int64_t index) {
    if (index / 2 == block_) return;
    block_ = index / 2;
    const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
    const auto high = [](uint64_t value) { return static_cast<uint32_t>(value >> 32); };
    const auto words =
        r123::Philox4x32()({{low(block_), high(block_), low(state_.draws), high(state_.draws)}},
                           {{low(state_.seed), high(state_.seed)}});
    bits_[0] = uint64_t{words[1]} << 32 | words[0];
    bits_[1] = uint64_t{words[3]} << 32 | words[2];
    if (distribution_.kind != Distribution::Kind::normal) return;
    const double radius = std::sqrt(-2 * std::log(1 - fraction(bits_[0], 53)));
    const double angle = 2 * std::numbers::pi * fraction(bits_[1], 53);
    normals_[0] = radius * std::cos(angle);
    normals_[1] = radius * std::sin(angle);
  }

  const Distribution& distribution_;
  GeneratorState state_;
  int digits_;
  int64_t block_ = -1;
  uint64_t bits_[2] = {};
  double normals_[2] = {};
};

}  // namespace tessera::detail::cpu
