#include "tessera/inspect/detail/difference.h"

#include <algorithm>
#include <cmath>

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

template <class T, class Close>
std::string first_mismatch(const Tensor& found, const std::vector<T>& wanted, const Close& close) {
  const std::vector<T> values = found.to_vector<T>();
  const auto [here, there] = std::mismatch(values.begin(), values.end(), wanted.begin(), close);
  if (here == values.end()) return {};
  return text("has {} at {}, not {}", *here, unravel(here - values.begin(), found.shape()), *there);
}

}  // namespace

double rounding_of(DType dtype) {
  dtype = real_type(dtype);
  if (!is_floating(dtype)) return 0;
  if (is_half(dtype)) return dtype == DType::float16 ? 2e-2 : 1e-1;
  return dtype == DType::float32 ? 1e-4 : 1e-10;
}

std::string difference(const Tensor& found, const Tensor& wanted, double tolerance,
                       std::optional<double> absolute) {
  if (found.dtype() != wanted.dtype() || found.shape() != wanted.shape()) {
    return text("is {}{}, not {}{}", found.dtype(), found.shape(), wanted.dtype(), wanted.shape());
  }
  if (is_complex(found.dtype()))
    return difference(found.view_as_real(), wanted.view_as_real(), tolerance, absolute);
  if (!is_floating(found.dtype())) {
    return first_mismatch(found, wanted.to_vector<int64_t>(), std::equal_to<>());
  }
  const std::vector<double> values = wanted.to_vector<double>();
  double scale = 0;
  for (const double value : values) {
    if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
  }
  const double allowed = std::max(tolerance * scale, absolute.value_or(tolerance));
  return first_mismatch(found, values, [&](double a, double b) {
    return a == b || std::abs(a - b) <= allowed || (std::isnan(a) && std::isnan(b));
  });
}

}  // namespace tessera::detail
