#include "tessera/ops/fft.h"

#include <cmath>

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/detail/transposed_fft.h"
#include "tessera/ops/ops.h"

namespace tessera::fft {
namespace {

using namespace detail;

const BuiltIn<Transform> kTransform({
    .name = "fft",
    .gradient = [](const OpBackward& backward, const Transform& a) -> Gradients {
      return {kTransform({backward.grad()},
                         {a.dims, a.points, pick(backward.shape(0), a.dims), !a.inverse, a.scale})};
    },
    .uses = uses_nothing(),
    .composition = [](const Tensors& z, const Transform& a) -> Tensors {
      return {transposed_fft(z[0], a)};
    },
});

/// `is_halved` says that the last dim of `x` has only the lowest frequencies.
Transform transform_for(std::string_view op, const DTensor& x, const Dims& listed,
                        const Options& options, bool inverse, bool is_halved = false) {
  const int count = !listed.empty()         ? listed.size()
                    : options.sizes.empty() ? x.ndim()
                                            : options.sizes.size();
  if (count == 0 || count > x.ndim() || (!options.sizes.empty() && options.sizes.size() != count)) {
    fail(
        "{}: the dims {} and the sizes {} do not fit the shape {}; give one size for each of one "
        "or more dims",
        op, listed, options.sizes, x.shape());
  }
  const Dims dims = listed.empty() ? all_dims(x.ndim()).slice(x.ndim() - count, x.ndim())
                                   : wrap_dims(op, listed, x.ndim());
  Shape points = options.sizes.empty() ? pick(x.shape(), dims) : options.sizes;
  if (is_halved && options.sizes.empty()) points.back() = 2 * (points.back() - 1);
  if (std::ranges::min(points) < 1)
    fail("{}: it would have {} points along the dims {}; each needs 1 or more", op, points, dims);
  check_shape(op, points);
  const auto total = static_cast<double>(numel(points));
  const bool divides = options.norm == (inverse ? Norm::backward : Norm::forward);
  return {dims, points, points, inverse,
          options.norm == Norm::ortho ? 1 / std::sqrt(total)
          : divides                   ? 1 / total
                                      : 1};
}

DTensor transformed(const DTensor& x, const Transform& transform) {
  return kTransform({as_type(x, promote_types(x.dtype(), DType::complex64))}, transform);
}

DTensor frequencies(std::string_view op, int64_t n, bool is_halved, const DeviceMesh& mesh,
                    double spacing, const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(DType::float32);
  if (n < 1 || !std::isnormal(spacing) || !is_inexact(dtype))
    fail(
        "{}: {} points at a spacing of {}, as {}; give 1 or more, a finite spacing other than 0, "
        "and a floating dtype",
        op, n, spacing, dtype);
  const DTensor index = arange(is_halved ? n / 2 + 1 : n, mesh);
  const DTensor cycles = is_halved ? index : where(2 * index < n, index, index - n);
  return to(to(cycles, DType::float64) / (static_cast<double>(n) * spacing), dtype);
}

}  // namespace

DTensor fftn(const DTensor& x, const Dims& dims, const Options& options) {
  const Composition steps("fftn");
  return transformed(x, transform_for("fftn", x, dims, options, false));
}

DTensor ifftn(const DTensor& x, const Dims& dims, const Options& options) {
  const Composition steps("ifftn");
  return transformed(x, transform_for("ifftn", x, dims, options, true));
}

DTensor rfftn(const DTensor& x, const Dims& dims, const Options& options) {
  const Composition steps("rfftn");
  if (is_complex(x.dtype())) fail("rfftn: the tensor is {}; use fftn, or take real()", x.dtype());
  Transform transform = transform_for("rfftn", x, dims, options, false);
  transform.kept.back() = transform.points.back() / 2 + 1;
  return transformed(x, transform);
}

// A frequency that is left out is the conjugate of one that is kept, so the two add up to twice the
// real part of that one. Only 0 and n / 2 have no twin.
DTensor irfftn(const DTensor& x, const Dims& dims, const Options& options) {
  const Composition steps("irfftn");
  const Transform transform = transform_for("irfftn", x, dims, options, true, true);
  const int last = transform.dims.back();
  const int64_t n = transform.points.back();
  const DTensor half = narrow(x, last, 0, std::min(x.size(last), n / 2 + 1));
  const DTensor index = along(arange_like(half, last), last, x.ndim());
  const DTensor is_lowest = index == 0;
  const DTensor counts = where(logical_or(is_lowest, 2 * index == n), 1, 2);
  return contiguous(real(
      transformed(as_type(half, promote_types(x.dtype(), DType::complex64)) * counts, transform)));
}

DTensor fftfreq(int64_t n, const DeviceMesh& mesh, double spacing, const TensorOptions& options) {
  return frequencies("fftfreq", n, false, mesh, spacing, options);
}

DTensor rfftfreq(int64_t n, const DeviceMesh& mesh, double spacing, const TensorOptions& options) {
  return frequencies("rfftfreq", n, true, mesh, spacing, options);
}

}  // namespace tessera::fft
