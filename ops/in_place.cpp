#include "tessera/ops/in_place.h"

#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/engine_mode.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/windows.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/slicing.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;

bool may_stay_pending(const DTensor& target, const DTensor& values) {
  return values.layout().pending() == target.layout().pending() || is_strict();
}

struct Carrying {
  bool may_stay_pending;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("may_stay_pending", may_stay_pending);
  }
};

/// Brings its second operand to the cuts of the first.
const BuiltIn<Carrying> kKeepCuts({
    .name = "copy_",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const Rule::Term term = rule.free(call.shapes[0]);
      rule.operand(term).pin(0).operand(term).result(term, call.dtypes[1]).allow_complex();
      return call.attributes[0] != 0 ? rule.rearranges({1}) : rule;
    },
    .kernel = [](const Call& call, const Carrying& /*attributes*/) { return call[1].compact(); },
});

/// Its first operand, laid out so that it can take the place of the second.
const BuiltIn<> kReplacement(
    {.name = "copy_",
     .gradient = pass_gradient,
     .uses = uses_nothing(),
     .composition = [](const Tensors& x, NoAttributes) -> Tensors {
       const DTensor& values = x[0];
       const DTensor& target = x[1];
       if (values.mesh() != target.mesh())
         return {values.redistribute(target.mesh(), target.layout().reduced())};
       return {kKeepCuts({like(target), values}, {may_stay_pending(target, values)})};
     }},
    {.layout_operand = 1});

/// Its first operand. The second stays in the graph, and gets a gradient of zero and not none.
const BuiltIn<> kOverwritten({
    .name = "overwritten",
    .gradient = [](const OpBackward& backward, NoAttributes) -> Gradients {
      return {{}, zeros_like(backward.grad())};
    },
    .uses = uses_nothing(),
    .composition = [](const Tensors& x, NoAttributes) -> Tensors { return {x[0]}; },
});

Rule write_slice_rule(const Signature& call) {
  const auto dim = static_cast<int>(call.attributes[0]);
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  Rule::Term part = term;
  part[dim] = Rule::Dim::window(dim, {call.attributes[1], call.attributes[2], call.attributes[3]});
  return rule.operand(term)
      .updates(0)
      .operand(rule.broadcast(part, call.shapes[1]))
      .result(term, call.dtypes[0])
      .rearranges({0, 1});
}

const BuiltIn<Slicing> kWriteSlice({
    .name = "write_slice_",
    .rule = write_slice_rule,
    .kernel =
        [](const Call& call, const Slicing& a) {
          Tensor& target = call.target();
          const Selection selection =
              window_selection(target.shape(), a.dim, call.indices(a.dim), a.window);
          target.write(selection, call[1].expand(shape_of(selection)));
          return target;
        },
    .gradient = [](const OpBackward& backward, const Slicing& a) -> Gradients {
      const DTensor written = take_window(backward.grad(), a.dim, a.window);
      return {
          backward.needs(0) ? kWriteSlice({backward.grad(), zeros_like(written)}, a) : DTensor(),
          written};
    },
    .uses = uses_nothing(),
});

void check_target(std::string_view op, const DTensor& x, const Shape& other, DType result) {
  check_in_place(op, x);
  if (broadcast_shapes(op, x.shape(), other) != x.shape()) {
    fail("{}: the shape {} does not broadcast to the target's, {}", op, other, x.shape());
  }
  if (traits_of(result).kind > traits_of(x.dtype()).kind) {
    fail(
        "{}: the result is {}, which a target of {} cannot hold; use the op without the underscore",
        op, result, x.dtype());
  }
}

/// Refuses a `source` that cannot come to `layout` on the mesh of the target `x`.
void check_other_mesh(std::string_view op, const DTensor& x, const DTensor& source,
                      const Layout& layout) {
  if (source.mesh().root() != x.mesh().root()) {
    fail("{}: the target is on {} and the source on {}; redistribute it first", op, x.mesh(),
         source.mesh());
  }
  if (!is_strict()) return;
  const Layout from = remembered_total(source) ? source.layout().reduced() : source.layout();
  const std::shared_ptr<const Route> routes[] = {
      nullptr, find_route(source.mesh(), from, x.mesh(), layout, source.dtype())};
  refuse_communication(op, routes);
}

/// In a pipeline, a target stays on its stage, so the source must be able to come there.
DTensor on_stage_of_target(std::string_view op, const DTensor& x, const DTensor& source) {
  const std::optional<DeviceMesh> later = later_stage(x.mesh(), source.mesh());
  if (!later) return source;
  if (is_on_all_stages(x.mesh()) || stage_of(*later)->stage() > stage_of(x.mesh())->stage()) {
    fail(
        "{}: the target is on {}, and cannot be written to from the later {}; make a new tensor, "
        "as x = x + y does",
        op, x.mesh(), *later);
  }
  return to_stage(source, x.mesh());
}

DTensor& replace(std::string_view op, DTensor& x, const DTensor& result) {
  const DTensor values = on_stage_of_target(op, x, as_type(result, x.dtype()));
  if (values.mesh() != x.mesh()) check_other_mesh(op, x, values, x.layout().reduced());
  assign(x, kReplacement({values, x}));
  return x;
}

using Arithmetic = DTensor (*)(const TensorOrScalar&, const TensorOrScalar&);

DTensor& update(std::string_view op, const MapDefinition& definition, Arithmetic arithmetic,
                DTensor& x, const TensorOrScalar& other) {
  const Pair in(op, x, other);
  const DType dtype = needs_floats(definition.kernel()) ? floating_type(in.dtype) : in.dtype;
  check_target(op, x, in.b.shape(), dtype);
  if (should_record({x, in.b}) || in.b.mesh() != x.mesh() ||
      stage_of(in.b.mesh()) != stage_of(x.mesh()) || dtype == DType::boolean || is_complex(dtype) ||
      current_capture()) {
    return replace(op, x, arithmetic(x, other));
  }
  assign(x, definition.in_place({x, in.b}, {dtype, x.dtype(), true}));
  return x;
}

DTensor& overwrite(std::string_view op, DTensor& x, const TensorOrScalar& source) {
  const Pair in(op, x, source);
  check_target(op, x, in.b.shape(), x.dtype());
  if (!source.tensor()) require_fits(op, source.scalar(), x.dtype());
  DTensor values =
      as_type(source.tensor() ? in.b : scalar_tensor(source.scalar(), x.mesh()), x.dtype());
  // Reduced before it is broadcast, less of it travels.
  if (values.numel() < x.numel() && !may_stay_pending(x, values)) {
    values = with_nothing_pending(values);
  }
  values = expand(values, x.shape());
  const bool cuts_history = should_record({x}) && !values.needs_grad();
  return replace(op, x, cuts_history ? kOverwritten({values, x}) : values);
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
  write_window("write_slice_", x, {dim, window}, as_type(source, x.dtype()));
  return x;
}

DTensor& masked_fill_(DTensor& x, const DTensor& mask, Scalar value) {
  require_mask("masked_fill_", mask);
  check_target("masked_fill_", x, mask.shape(), x.dtype());
  return replace("masked_fill_", x, masked_fill(x, mask, value));
}

DTensor detail::brought_to_target(std::string_view op, const DTensor& target,
                                  const DTensor& source) {
  const DTensor operand = on_stage_of_target(op, target, source);
  if (operand.mesh() == target.mesh()) return operand;
  const Layout layout = Layout::replicated(operand.shape(), target.mesh().shape());
  check_other_mesh(op, target, operand, layout);
  return operand.redistribute(target.mesh(), layout);
}

void detail::write_window(std::string_view op, DTensor& x, const Slicing& slicing,
                          const DTensor& values) {
  const DTensor source = brought_to_target(op, x, values);
  // A capture that refuses the target must do so before it is written to.
  assign(x, current_capture() ? kWriteSlice({x, source}, slicing)
                              : kWriteSlice.in_place({x, source}, slicing));
}

}  // namespace tessera
