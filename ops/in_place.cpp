#include "tessera/ops/in_place.h"

#include "tessera/dtensor/detail/oversight.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/windows.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/slicing.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;

/// Brings a result to the cuts of the tensor whose place it takes. The attribute says whether its
/// reduction may stay pending.
const Op kKeepCuts("copy_", [](const Signature& call) {
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  rule.operand(term).pin(0).operand(term).result(term, call.dtypes[1]);
  return call.attributes[0] != 0 ? rule.rearranges({1}) : rule;
});

const Op kWriteSlice("write_slice_", [](const Signature& call) {
  const auto dim = static_cast<int>(call.attributes[0]);
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  Rule::Term part = term;
  part[dim] = Rule::Dim::window(dim, {call.attributes[1], call.shapes[1][dim]});
  return rule.operand(term)
      .updates(0)
      .operand(rule.broadcast(part, call.shapes[1]))
      .result(term, call.dtypes[0])
      .rearranges({0, 1});
});

void check_target(std::string_view op, const DTensor& x, const Shape& other, DType result) {
  check_in_place(op, x);
  if (broadcast_shapes(op, x.shape(), other) != x.shape()) {
    fail("{}: the shape {} does not broadcast to the target's, {}", op, other, x.shape());
  }
  if ((is_floating(result) && !is_floating(x.dtype())) ||
      (result != DType::boolean && x.dtype() == DType::boolean)) {
    fail(
        "{}: the result is {}, which a target of {} cannot hold; use the op without the underscore",
        op, result, x.dtype());
  }
}

/// `source` on the mesh of the target `x`, which must have the same root.
DTensor on_mesh_of(std::string_view op, const DTensor& x, const DTensor& source,
                   const Layout& layout) {
  if (source.mesh().root() != x.mesh().root()) {
    fail("{}: the target is on {} and the source on {}; redistribute it first", op, x.mesh(),
         source.mesh());
  }
  if (is_strict()) {
    refuse_communication(op, {nullptr, find_route(source.mesh(), source.layout(), x.mesh(), layout,
                                                  source.dtype())});
  }
  return source.redistribute(x.mesh(), layout);
}

bool may_stay_pending(const DTensor& target, const DTensor& values) {
  return values.layout().pending() == target.layout().pending() || is_strict();
}

DTensor& replace(std::string_view op, DTensor& x, const DTensor& result) {
  const DTensor values = as_type(result, x.dtype());
  if (values.mesh() != x.mesh()) {
    assign(x, on_mesh_of(op, x, values, x.layout().reduced()));
    return x;
  }
  const DTensor like = zeros_view(x.mesh(), x.layout(), DType::uint8);
  const Call call(kKeepCuts, {like, values}, {may_stay_pending(x, values)});
  const DTensor y = call.wrap(call[1].compact());
  if (should_record({values})) {
    record(op, {y}, {values}, [](const Backward& backward) { return backward.grads; });
  }
  assign(x, y);
  return x;
}

using Arithmetic = DTensor (*)(const TensorOrScalar&, const TensorOrScalar&);

DTensor& update(std::string_view op, const MapDefinition& definition, Arithmetic arithmetic,
                DTensor& x, const TensorOrScalar& other) {
  const Pair in(op, x, other);
  const DType dtype = needs_floats(definition.kernel) ? floating_type(in.dtype) : in.dtype;
  check_target(op, x, in.b.shape(), dtype);
  if (should_record({x, in.b}) || in.b.mesh() != x.mesh() || dtype == DType::boolean) {
    return replace(op, x, arithmetic(x, other));
  }
  map_in_place(definition, x, in.b, dtype);
  return x;
}

DTensor& overwrite(std::string_view op, DTensor& x, const TensorOrScalar& source) {
  const Pair in(op, x, source);
  check_target(op, x, in.b.shape(), x.dtype());
  DTensor values = as_type(in.b, x.dtype());
  // Reduced before it is broadcast, less of it travels.
  if (values.numel() < x.numel() && !may_stay_pending(x, values)) {
    values = values.redistribute(values.mesh(), values.layout().reduced());
  }
  values = expand(values, x.shape());
  if (!should_record({x}) || values.needs_grad()) return replace(op, x, values);
  // It stays in the graph, so that what came before gets a gradient of zero and not none.
  record(op, {values}, {x},
         [](const Backward& backward) { return Gradients{zeros_like(backward.grad())}; });
  return replace(op, x, values);
}

}  // namespace

DTensor& add_(DTensor& x, const TensorOrScalar& other) {
  return update("add_", kAdd, add, x, other);
}
DTensor& sub_(DTensor& x, const TensorOrScalar& other) {
  return update("sub_", kSub, sub, x, other);
}
DTensor& mul_(DTensor& x, const TensorOrScalar& other) {
  return update("mul_", product_of(x, other), mul, x, other);
}
DTensor& div_(DTensor& x, const TensorOrScalar& other) {
  return update("div_", quotient_of(x, other), div, x, other);
}
DTensor& copy_(DTensor& x, const TensorOrScalar& source) { return overwrite("copy_", x, source); }
DTensor& fill_(DTensor& x, const TensorOrScalar& value) { return overwrite("fill_", x, value); }

DTensor& clamp_(DTensor& x, const ClampOptions& bounds) {
  check_target("clamp_", x, {},
               result_type({x, bounds.min.value_or(false), bounds.max.value_or(false)}));
  return replace("clamp_", x, clamp(x, bounds));
}

DTensor& write_slice_(DTensor& x, const DTensor& source, int dim, int64_t start) {
  check_in_place("write_slice_", x);
  dim = wrap_dim("write_slice_", dim, x.ndim());
  const int64_t extent = x.shape()[dim];
  const Window window{start < 0 ? start + extent : start,
                      source.ndim() == x.ndim() ? source.shape()[dim] : -1};
  const Shape part = with_extent(x.shape(), dim, window.count);
  if (window.start < 0 || window.count < 0 || window.count > extent - window.start ||
      broadcast_shapes("write_slice_", part, source.shape()) != part) {
    fail("write_slice_: the shape {} does not fit into {} from index {} of dim {}", source.shape(),
         x.shape(), start, dim);
  }
  DTensor values = as_type(source, x.dtype());
  if (values.mesh() != x.mesh()) {
    values =
        on_mesh_of("write_slice_", x, values, Layout::replicated(values.shape(), x.mesh().shape()));
  }
  const Call call(kWriteSlice, {x, values}, {dim, window.start});
  Tensor& own = state_of(x).shard;
  Tensor moved = &call[0] == &own ? Tensor() : call[0];
  Tensor& target = moved.defined() ? moved : own;
  const Selection selection = window_selection(target.shape(), dim, call.indices(dim), window);
  target.write(selection, call[1].expand(shape_of(selection)));
  const DTensor y = call.wrap(target);
  if (should_record({x, values})) {
    record("write_slice_", {y}, {x, values}, [dim, window](const Backward& backward) {
      const DTensor written = narrow(backward.grad(), dim, window.start, window.count);
      DTensor rest = backward.grad().detach();
      return Gradients{backward.needs[0]
                           ? write_slice_(rest, zeros_like(written), dim, window.start)
                           : DTensor(),
                       written};
    });
  }
  assign(x, y);
  return x;
}

}  // namespace tessera
