#include "tessera/tensor/cpu/row_math.h"

#include <array>
#include <utility>

#include "tessera/tensor/cpu/own_eigen.h"
#include "tessera/tensor/detail/rare_math.h"

// After the header above, which renames the namespace.
#include <unsupported/Eigen/SpecialFunctions>

namespace tessera::detail::cpu {
namespace {

/// A vector of floats with what `transcendental` needs.
struct Lanes {
  Lanes(float value) : values(broadcast(value)) {}
  Lanes(Floats lanes) : values(lanes) {}

  friend Lanes operator-(const Lanes& a) { return -a.values; }
  friend Lanes operator+(const Lanes& a, const Lanes& b) { return a.values + b.values; }
  friend Lanes operator-(const Lanes& a, const Lanes& b) { return a.values - b.values; }
  friend Lanes operator*(const Lanes& a, const Lanes& b) { return a.values * b.values; }
  friend Lanes operator/(const Lanes& a, const Lanes& b) { return a.values / b.values; }
  friend Lanes exp(const Lanes& a) { return exp_of(a.values); }
  friend Lanes tanh(const Lanes& a) { return a.keeping_nan(a.array().tanh()); }
  friend Lanes erf(const Lanes& a) { return a.keeping_nan(a.array().erf()); }

  using Array = Eigen::Array<float, kLanes<float>, 1>;

  Array array() const {
    Array copy;
    store(values, copy.data());
    return copy;
  }
  /// Eigen clamps the argument, which loses NaN.
  Floats keeping_nan(const Array& result) const {
    return values <= std::numeric_limits<float>::infinity() ? load(result.data()) : values;
  }

  Floats values;
};

template <MapOp op, class T>
[[gnu::flatten]] void map_row(int64_t count, const T* a, const T* b, const T* c, T* out) {
  if constexpr (std::is_same_v<T, float> && is_transcendental(op)) {
    in_vectors<T>(count, [&](int64_t i, int64_t n) {
      store(transcendental<op, T, Lanes>(load(a + i, n), load(b + i, n), load(c + i, n)).values,
            out + i, n);
    });
  } else if constexpr (is_rare(op)) {
    for (int64_t i = 0; i < count; ++i) out[i] = apply_rare<op>(a[i], b[i]);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = apply<op>(a[i], b[i], c[i]);
  }
}

template <MapOp op, class T>
constexpr RowFunction<T> entry() {
  if constexpr ((std::is_integral_v<T> && needs_floats(op)) ||
                (is_rare(op) && !std::is_same_v<T, double>)) {
    return nullptr;
  } else {
    return &map_row<op, T>;
  }
}

template <class T, size_t... Op>
constexpr auto make_table(std::index_sequence<Op...>) {
  return std::array{entry<static_cast<MapOp>(Op), T>()...};
}

}  // namespace

template <class T>
RowFunction<T> row_function(MapOp op) {
  static constexpr auto kTable =
      make_table<T>(std::make_index_sequence<static_cast<size_t>(MapOp::count)>());
  return kTable[static_cast<size_t>(op)];
}

template RowFunction<int64_t> row_function(MapOp);
template RowFunction<float> row_function(MapOp);
template RowFunction<double> row_function(MapOp);

}  // namespace tessera::detail::cpu
