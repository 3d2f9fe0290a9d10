#include <numbers>

#include <Random123/philox.h>

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/rows.h"

namespace tessera::detail::cpu {
namespace {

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

/// Writes the values at the global indices `run` to `to`, and returns the end.
template <class T, class Value>
std::byte* write_run(Run run, const Value& value, DType dtype, std::byte* to) {
  T buffer[kBlock];
  for (int64_t first = run.begin; first < run.end; first += kBlock) {
    const int64_t count = std::min(kBlock, run.end - first);
    for (int64_t i = 0; i < count; ++i) buffer[i] = value(first + i);
    convert(reinterpret_cast<std::byte*>(buffer), dtype_of<T>(), 1, to, dtype, 1, count);
    to += count * item_size(dtype);
  }
  return to;
}

}  // namespace

void CpuKernels::random(const Distribution& distribution, GeneratorState state,
                        const Shape& global_shape, const Selection& held, const Tensor& out) const {
  if (held.empty()) return random(distribution, state, {1}, select_all({1}), out.reshape({1}));
  const int last = out.ndim() - 1;
  const Shape rows = out.shape().slice(0, last);
  const int64_t width = out.shape()[last];
  const Shape strides = row_major_strides(global_shape);
  std::vector<std::vector<int64_t>> indices(last);
  for (int dim = 0; dim < last; ++dim) indices[dim] = held[dim].to_vector();
  const bool whole_numbers = distribution.kind >= Distribution::Kind::integers;

  parallel_for(numel(rows), 32 * width, [&](int64_t begin, int64_t end) {
    Draw draw(distribution, state, out.dtype());
    const auto integer = [&](int64_t index) { return draw.integer(index); };
    const auto real = [&](int64_t index) { return draw.real(index); };
    std::byte* to = output_bytes(out) + begin * width * item_size(out.dtype());
    Coordinate at = unravel(begin, rows);
    for (int64_t row = begin; row < end; ++row, advance(at, rows)) {
      int64_t offset = 0;
      for (int dim = 0; dim < last; ++dim) offset += indices[dim][at[dim]] * strides[dim];
      for (const Run columns : held[last]) {
        const Run run{offset + columns.begin, offset + columns.end};
        to = whole_numbers ? write_run<int64_t>(run, integer, out.dtype(), to)
                           : write_run<double>(run, real, out.dtype(), to);
      }
    }
  });
}

}  // namespace tessera::detail::cpu
