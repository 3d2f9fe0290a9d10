#include "tessera/inspect/detail/terms.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "tessera/dtensor/local_values.h"
#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail {
namespace {

/// Each function gives the term of a rank that does not own the element, and keeps in `own` what is
/// left for the owner. `step` is one of -3 to 3 and not 0.
double other_term(ReduceOp op, DType /*dtype*/, double value, int step, double& own) {
  int exponent = 0;
  if (std::isfinite(value)) std::frexp(value, &exponent);
  if (op == ReduceOp::max) return value - std::ldexp(std::abs(step), exponent);
  if (op == ReduceOp::min) return value + std::ldexp(std::abs(step), exponent);
  if (op == ReduceOp::prod) {
    const double factor = std::copysign(std::ldexp(1, std::abs(step) - 2), step);
    own /= factor;
    return factor;
  }
  own -= std::ldexp(step, exponent - 2);
  return std::ldexp(step, exponent - 2);
}

int64_t other_term(ReduceOp op, DType dtype, int64_t value, int step, int64_t& own) {
  if (dtype == DType::boolean) {
    const bool is_or = op == ReduceOp::sum || op == ReduceOp::max;
    return is_or ? value != 0 && step > 0 : value != 0 || step > 0;
  }
  const int64_t distance = std::abs(step);
  const int64_t bound = local::identity(op, dtype).integer();
  if (op == ReduceOp::max) return std::max(value, bound + distance) - distance;
  if (op == ReduceOp::min) return std::min(value, bound - distance) + distance;
  // Sums and products wrap, in the narrower dtypes too.
  const auto left = static_cast<uint64_t>(own);
  if (op == ReduceOp::prod) {
    own = static_cast<int64_t>(step < 0 ? -left : left);
    return step < 0 ? -1 : 1;
  }
  own = static_cast<int64_t>(left - static_cast<uint64_t>(step));
  return step;
}

template <class T>
Tensor term_of(const Tensor& whole, ReduceOp op, int64_t term, int64_t terms, uint64_t seed) {
  std::mt19937_64 draws(seed);
  std::vector<T> values = whole.to_vector<T>();
  for (T& value : values) {
    const auto owner = static_cast<int64_t>(draws() % terms);
    T own = value;
    T mine = 0;
    for (int64_t other = 0; other < terms; ++other) {
      if (other == owner) continue;
      const int step = static_cast<int>(draws() % 6) - 3;
      const T drawn = other_term(op, whole.dtype(), value, step < 0 ? step : step + 1, own);
      if (other == term) mine = drawn;
    }
    value = term == owner ? own : mine;
    if (op == ReduceOp::avg) value *= static_cast<T>(terms);
  }
  return Tensor::from(values, whole.shape()).to(whole.dtype());
}

}  // namespace

Tensor with_spare_bits(const Tensor& x) {
  if (!is_floating(x.dtype())) return x;
  const int kept = x.dtype() == DType::float64   ? 46
                   : x.dtype() == DType::float32 ? 17
                   : x.dtype() == DType::float16 ? 5
                                                 : 4;
  std::vector<double> values = x.to_vector<double>();
  for (double& value : values) {
    int exponent = 0;
    const double mantissa = std::frexp(value, &exponent);
    if (std::isfinite(value)) {
      value = std::ldexp(std::trunc(std::ldexp(mantissa, kept)), exponent - kept);
    }
  }
  return Tensor::from(values, x.shape()).to(x.dtype());
}

DTensor with_unequal_terms(const Tensor& whole, const DeviceMesh& mesh,
                           const Placements& placements, uint64_t seed) {
  const Layout layout(whole.shape(), mesh.shape(), placements);
  Tensor mine = whole;
  if (!layout.pending().empty() && mesh.is_member()) {
    const MeshDimSet dims = layout.pending().dims;
    mine = (is_floating(whole.dtype())
                ? term_of<double>
                : term_of<int64_t>)(whole, layout.pending().op,
                                    position_along(mesh.shape(), dims, mesh.coordinate()),
                                    group_size(mesh.shape(), dims), seed);
  }
  if (mesh.is_member()) mine = mine.select(layout.indices(mesh.coordinate()));
  return from_local(mine, mesh, placements, {.shape = whole.shape()});
}

}  // namespace tessera::detail
