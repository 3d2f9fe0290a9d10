#include "tessera/tensor/cpu/row_math.h"

#include <array>
#include <utility>

#include <Eigen/Core>
#include <unsupported/Eigen/SpecialFunctions>

namespace tessera::detail::cpu {
namespace {

constexpr int kWidth = 16;

/// A vector of floats with what `transcendental` needs.
struct Lanes {
  using Array = Eigen::Array<float, kWidth, 1>;

  Lanes(float value) : values(Array::Constant(value)) {}
  Lanes(const Array& array) : values(array) {}

  /// The missing lanes of a short load are zero.
  static Lanes load(const float* from, int64_t count = kWidth) {
    if (count == kWidth) return {Array::Map(from)};
    Lanes padded(0.0F);
    std::copy_n(from, count, padded.values.data());
    return padded;
  }
  void store(float* to, int64_t count = kWidth) const { std::copy_n(values.data(), count, to); }

  friend Lanes operator-(const Lanes& a) { return {-a.values}; }
  friend Lanes operator+(const Lanes& a, const Lanes& b) { return {a.values + b.values}; }
  friend Lanes operator-(const Lanes& a, const Lanes& b) { return {a.values - b.values}; }
  friend Lanes operator*(const Lanes& a, const Lanes& b) { return {a.values * b.values}; }
  friend Lanes operator/(const Lanes& a, const Lanes& b) { return {a.values / b.values}; }
  friend Lanes tanh(const Lanes& a) { return keep_nan(a, {a.values.tanh()}); }
  friend Lanes erf(const Lanes& a) { return keep_nan(a, {a.values.erf()}); }

  /// Eigen clamps the argument, so exp(-inf) would not be zero, and masks depend on that. Results
  /// below the smallest normal float become zero too.
  friend Lanes exp(const Lanes& a) {
    constexpr float kLowest = -87.3F;
    Lanes result(a.values.max(kLowest).exp());
#pragma omp simd
    for (int l = 0; l < kWidth; ++l) {
      result.values[l] = a.values[l] < kLowest ? 0.0F : result.values[l];
    }
    return keep_nan(a, result);
  }

  static Lanes keep_nan(const Lanes& argument, Lanes result) {
#pragma omp simd
    for (int l = 0; l < kWidth; ++l) {
      result.values[l] = is_nan(argument.values[l]) ? argument.values[l] : result.values[l];
    }
    return result;
  }

  Array values;
};

/// Calls `body(first, count)` for whole vectors and then the rest.
template <class Body>
[[gnu::always_inline]] inline void in_vectors(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kWidth <= count; i += kWidth) body(i, kWidth);
  if (i < count) body(i, count - i);
}

template <MapOp op, class T>
[[gnu::flatten]] void map_row(int64_t count, const T* a, const T* b, const T* c, T* out) {
  if constexpr (std::is_same_v<T, float> && is_transcendental(op)) {
    in_vectors(count, [&](int64_t i, int64_t n) {
      transcendental<op, float>(Lanes::load(a + i, n), Lanes::load(b + i, n), Lanes::load(c + i, n))
          .store(out + i, n);
    });
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = apply<op>(a[i], b[i], c[i]);
  }
}

template <MapOp op, class T>
constexpr RowFunction<T> entry() {
  if constexpr (std::is_integral_v<T> && needs_floats(op)) {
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

[[gnu::flatten]] float exponentiate(float* x, int64_t count, float shift) {
  in_vectors(count,
             [&](int64_t i, int64_t n) { exp(Lanes::load(x + i, n) - shift).store(x + i, n); });
  // Eigen's own sum would round differently from one address to another.
  return fold<MapOp::add>(0.0F, count, [x](int64_t i) { return x[i]; });
}

double exponentiate(double* x, int64_t count, double shift) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += x[i] = std::exp(x[i] - shift);
  return sum;
}

}  // namespace tessera::detail::cpu
