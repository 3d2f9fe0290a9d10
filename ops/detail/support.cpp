#include "tessera/ops/detail/support.h"

#include <cmath>

#include "tessera/dtensor/detail/engine_mode.h"
#include "tessera/dtensor/detail/op_plan.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/unary.h"

namespace tessera::detail {
namespace {

Rule pinned_rule(const Signature& call) {
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  return rule.operand(term).result(term, call.dtypes[0]).pin(0).allow_complex();
}

const BuiltIn<> kReducePending({
    .name = "reduce_pending",
    .rule = pinned_rule,
    .kernel = [](const Call& call, NoAttributes) { return call[0]; },
    .gradient = pass_gradient,
    .uses = uses_nothing(),
});

// Checks of values are ops, so that a replay makes them too.

struct Refusal {
  std::string message;

  void describe(AttributeWriter& writer) const { writer.for_kernel("message", message); }
};

const BuiltIn<Refusal> kRefuseAny({
    .name = "refuse_any",
    .rule = pinned_rule,
    .kernel =
        [](const Call& call, const Refusal& a) {
          local::refuse_any(call[0], a.message);
          return call[0];
        },
});

struct IndexRange {
  std::string_view op;
  int64_t extent;

  void describe(AttributeWriter& writer) const { writer.for_kernel("extent", extent); }
};

const BuiltIn<IndexRange> kCheckRange({
    .name = "check_range",
    .rule = pinned_rule,
    .kernel =
        [](const Call& call, const IndexRange& a) {
          local::locate(a.op, call[0], {}, a.extent);
          return call[0];
        },
});

}  // namespace

Rule::Term with_whole_dims(Rule& rule, const Shape& shape, const Dims& dims) {
  Rule::Term term;
  for (int dim = 0; dim < shape.size(); ++dim) {
    term.emplace_back(dims.contains(dim) ? rule.whole(shape[dim]) : rule.free(shape[dim]));
  }
  return term;
}

void require_floating(std::string_view op, const DTensor& x) {
  if (!is_floating(x.dtype())) {
    fail(
        "{}: it needs a floating dtype, not {}; {}", op, x.dtype(),
        is_complex(x.dtype()) ? "apply it to real() and imag(), or to abs()" : "convert with to()");
  }
}

void require_indices(std::string_view op, const DTensor& index) {
  if (index.dtype() != DType::int64 && index.dtype() != DType::int32) {
    fail("{}: indices must be int64 or int32, not {}; convert them with to()", op, index.dtype());
  }
}

void require_weights_for(std::string_view op, const DTensor& x, const DTensor& weights) {
  require_floating(op, x);
  if (weights.dtype() != x.dtype() && !(x.dtype() == DType::float32 && is_half(weights.dtype()))) {
    fail("{}: the input is {} and the weights {}; convert them to one dtype", op, x.dtype(),
         weights.dtype());
  }
}

void require_mask(std::string_view op, const DTensor& mask) {
  if (mask.dtype() != DType::boolean) {
    fail("{}: the mask must be bool, not {}; compare it with 0", op, mask.dtype());
  }
}

Dims resolve(std::string_view op, const DimList& dims, int ndim) {
  Dims wrapped = wrap_dims(op, dims.dims, std::max(ndim, 1));
  std::ranges::sort(wrapped);
  return wrapped.empty() || ndim == 0 ? all_dims(ndim) : wrapped;
}

void refuse_any(const DTensor& faults, std::string_view message) {
  kRefuseAny({faults}, {std::string(message)});
}

void check_range(std::string_view op, const DTensor& indices, int64_t extent) {
  kCheckRange({indices}, {op, extent});
}

void require_fits(std::string_view op, Scalar value, DType dtype) {
  const bool is_real = is_floating(value.dtype());
  if (is_inexact(dtype) || dtype == DType::boolean || (dtype == DType::int64 && !is_real)) return;
  const int bits = 8 * static_cast<int>(item_size(dtype));
  const double end = std::ldexp(1.0, dtype == DType::uint8 ? bits : bits - 1);
  const double least = dtype != DType::uint8 ? -end : is_real ? 0 : 1 - end;
  if (!(std::trunc(value.real()) >= least && value.real() < end)) {
    fail("{}: {} cannot hold the number {}; give one in its range, or convert the tensor first", op,
         dtype, value.real());
  }
}

DTensor with_nothing_pending(const DTensor& x) { return kReducePending({x}); }

DTensor as_type(const DTensor& x, DType dtype) { return x.dtype() == dtype ? x : to(x, dtype); }

DTensor lifted(const DTensor& x, const DeviceMesh& common) {
  const DTensor y = to_stage(x, common);
  return y.mesh() == common ? y : y.redistribute(common, lift(y.layout(), y.mesh(), common));
}

Tensor operand_shard(std::string_view op, const DTensor& x, const Layout& layout) {
  if (is_strict() && !(remembered_total(x) && layout == x.layout().reduced())) {
    const std::shared_ptr<const Route> route =
        find_route(x.mesh(), x.layout(), x.mesh(), layout, x.dtype());
    refuse_communication(op, {&route, 1});
  }
  return shard_in(op, x, layout);
}

DTensor result_from(const DTensor& x, Tensor shard, const Layout& layout) {
  DTensor y = wrap(std::move(shard), x.mesh(), layout);
  state_of(y).provenance.part_since_seeding = state_of(x).provenance.part_since_seeding;
  return y;
}

Tensor take_total(const Call& call, int result, DTensor* total) {
  const Pending& pending = call.layout(result).pending();
  if (total == nullptr || !total->defined() || total->layout() != call.layout(result) ||
      total->dtype() != call.dtype(result) || total->mesh() != call.plan().mesh ||
      (!pending.empty() && pending.op != ReduceOp::sum)) {
    return {};
  }
  return state_of(std::exchange(*total, {})).shard;
}

Layout with_dim(const Layout& layout, int dim, const DimLayout& cut, MeshDimSet taken) {
  std::vector<DimLayout> dims = layout.dims();
  for (int other = 0; other < layout.ndim(); ++other) {
    dims[other] = other == dim ? cut : dims[other].keeping(dims[other].mesh_dims() - taken);
  }
  return {layout.mesh_shape(), std::move(dims), {}};
}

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
