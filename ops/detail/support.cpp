#include "tessera/ops/detail/support.h"

#include "tessera/ops/shapes.h"
#include "tessera/ops/unary.h"

namespace tessera::detail {
namespace {

const Op kReducePending("reduce_pending", [](const Signature& call) {
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  return rule.operand(term).result(term, call.dtypes[0]).pin(0);
});

}  // namespace

void require_floating(std::string_view op, const DTensor& x) {
  if (!is_floating(x.dtype())) {
    fail("{}: it needs a floating dtype, not {}; convert with to()", op, x.dtype());
  }
}

void require_indices(std::string_view op, const DTensor& index) {
  if (index.dtype() != DType::int64 && index.dtype() != DType::int32) {
    fail("{}: indices must be int64 or int32, not {}; convert them with to()", op, index.dtype());
  }
}

Dims resolve(std::string_view op, const DimList& dims, int ndim) {
  Dims wrapped = wrap_dims(op, dims.dims, std::max(ndim, 1));
  std::sort(wrapped.begin(), wrapped.end());
  return wrapped.empty() || ndim == 0 ? all_dims(ndim) : wrapped;
}

Layout layout_of_dim(const DTensor& x, int dim) {
  return {x.mesh().shape(), {x.layout().dims()[dim]}, {}};
}

DTensor like_dim(const DTensor& x, int dim) {
  return zeros_view(x.mesh(), layout_of_dim(x, dim), DType::uint8);
}

DTensor with_nothing_pending(const DTensor& x) {
  const Call call(kReducePending, {x});
  return call.wrap(call[0]);
}

DTensor as_type(const DTensor& x, DType dtype) { return x.dtype() == dtype ? x : to(x, dtype); }

Shape with_extent(Shape shape, int dim, int64_t extent) {
  shape[dim] = extent;
  return shape;
}

DTensor along(const DTensor& x, int dim, int ndim) {
  DTensor spread = x;
  for (int other = 0; other < ndim; ++other) {
    if (other != dim) spread = unsqueeze(spread, other);
  }
  return spread;
}

}  // namespace tessera::detail
