// Between a tensor on a mesh and the ranks' own values.

#include "tessera/dtensor/local_values.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/layout_of_pieces.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/scaled.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/replicas.h"

namespace tessera {
namespace {

using namespace detail;

DTensor on_own_mesh(const Tensor& shard, const DeviceMesh& mesh) {
  // Outside the mesh the shard has no data, and neither has anything computed from it.
  const DeviceMesh own = mesh.is_member()
                             ? mesh.local()
                             : DeviceMesh(mesh.world(), {{"local", 1}},
                                          {.ranks = {mesh.world().rank()}, .device = Device::meta});
  return wrap(shard, own, Layout::replicated(shard.shape(), own.shape()));
}

/// The derivative of a pending reduction by one of its terms.
double term_weight(std::string_view op, const Layout& layout) {
  const Pending& pending = layout.pending();
  if (pending.empty() || pending.op == ReduceOp::sum) return 1;
  if (pending.op != ReduceOp::avg) {
    fail(
        "{}: gradients do not flow through the terms of Partial({}); reduce it with an op such as "
        "amax",
        op, pending.op);
  }
  return 1 / static_cast<double>(detail::group_size(layout.mesh_shape(), pending.dims));
}

/// The layout that the ranks' gradients of their shards have together, if it is known.
std::optional<Layout> gradient_layout(std::string_view op, const Layout& layout,
                                      const Placements& placements) {
  const Shape& mesh = layout.mesh_shape();
  if (placements.empty()) {
    if (detail::group_size(mesh, layout.cut_dims()) == numel(mesh)) return layout;
    return std::nullopt;
  }
  Pending pending;
  bool fits = std::ssize(placements) == mesh.size();
  for (int dim = 0; fits && dim < mesh.size(); ++dim) {
    const Shard* shard = placements[dim].shard();
    if (const Partial* partial = placements[dim].partial()) {
      fits = partial->op <= ReduceOp::avg && (pending.empty() || pending.op == partial->op);
      pending = {pending.dims | MeshDimSet::of(dim), partial->op};
    }
    if (mesh[dim] == 1 || numel(layout.shape()) == 0) continue;
    fits = fits &&
           (shard ? layout.cut_dims(detail::wrap_dim(op, shard->dim, layout.ndim())).contains(dim)
                  : !layout.cut_dims().contains(dim));
  }
  if (!fits) {
    fail(
        "{}: the gradient placements {} do not fit {}; repeat each Shard, and give Replicate or "
        "Partial(sum) for the rest",
        op, placements, layout.placements());
  }
  return layout.with_pending({pending.dims - layout.cut_dims(), pending.op});
}

// Taking the ranks' shards and putting them together are each other's gradients.

struct ToLocal {
  std::string_view op;
  /// The layout that the ranks' gradients have together, if it is known.
  std::optional<Layout> grad_layout;
  double scale = 1;
  /// Of the operand.
  DeviceMesh mesh;
  Layout layout;

  void describe(AttributeWriter& /*writer*/) const {}
};

struct FromLocal {
  DeviceMesh mesh;
  Layout layout;
  double scale = 1;

  void describe(AttributeWriter& /*writer*/) const {}
};

DTensor assemble(const DTensor& piece, const FromLocal& attributes);

const BuiltIn<ToLocal> kToLocal(
    {.name = "to_local",
     .gradient = [](const OpBackward& backward, const ToLocal& a) -> Gradients {
       if (!a.grad_layout) {
         fail(
             "{}: the gradient of a local view of {} is ambiguous; pass grad_placements, with "
             "Replicate where all ranks compute the same and Partial where each uses its own data",
             a.op, a.layout.placements());
       }
       return {assemble(backward.grad(),
                        {a.mesh, *a.grad_layout, a.scale / term_weight(a.op, a.layout)})};
     },
     .uses = uses_nothing(),
     .composition = [](const Tensors& x, const ToLocal& a) -> Tensors {
       const TensorState& state = state_of(x[0]);
       const DTensor y = on_own_mesh(scaled(state.shard, a.scale), a.mesh);
       state_of(y).provenance.part_since_seeding = a.layout.cut_dims().empty()
                                                       ? state.provenance.part_since_seeding
                                                       : RankContext::current().seedings;
       return {y};
     }},
    {.always_runs = true});

const BuiltIn<FromLocal> kFromLocal(
    {.name = "from_local",
     .gradient = [](const OpBackward& backward, const FromLocal& a) -> Gradients {
       const DTensor& grad = backward.grad();
       if (!a.mesh.is_member()) return {DTensor()};
       return {kToLocal({grad},
                        {"from_local", a.layout.with_pending({a.layout.pending().dims}),
                         a.scale * term_weight("from_local", a.layout), a.mesh, grad.layout()})};
     },
     .uses = uses_nothing(),
     .composition = [](const Tensors& x, const FromLocal& a) -> Tensors {
       return {wrap(scaled(state_of(x[0]).shard, a.scale), a.mesh, a.layout)};
     }});

DTensor assemble(const DTensor& piece, const FromLocal& attributes) {
  return kFromLocal({piece}, attributes);
}

void refuse_local_values(std::string_view op) {
  refuse_capture(op, "local values depend on the layout; write it in ops on whole DTensors");
}

DTensor local_view(std::string_view op, const DTensor& x, const Placements& grad_placements) {
  refuse_local_values(op);
  return kToLocal({x},
                  {op, gradient_layout(op, x.layout(), grad_placements), 1, x.mesh(), x.layout()});
}

Layout layout_around(const Tensor& shard, const DeviceMesh& mesh, const Placements& placements,
                     const FromLocalOptions& options) {
  constexpr std::string_view kName = "from_local";
  if (mesh.is_member() && !options.shape) {
    return layout_of_pieces(kName, detail::gather_types(kName, mesh.communicator(), shard), mesh,
                            placements);
  }
  if (!shard.defined()) fail("from_local: rank {} passes an undefined tensor", mesh.world().rank());
  if (!options.shape) {
    const std::vector<detail::TensorType> alike(mesh.size(), {true, shard.dtype(), shard.shape()});
    return layout_of_pieces(kName, alike, mesh, placements);
  }
  Layout layout(*options.shape, mesh.shape(), placements, kName);
  if (mesh.is_member() && shard.shape() != detail::shard_shape(mesh, layout)) {
    fail(
        "from_local: rank {} passes the shape {}, but {} as {} gives it {}; for other sizes use "
        "Split::sizes, or give no shape",
        mesh.world().rank(), shard.shape(), *options.shape, placements,
        detail::shard_shape(mesh, layout));
  }
  return layout;
}

}  // namespace

DTensor DTensor::to_local(const Placements& grad_placements) const {
  return local_view("to_local", *this, grad_placements);
}

DTensor DTensor::full_tensor(const Placements& grad_placements) const {
  detail::watch_replicas("full_tensor", *this);
  return local_view("full_tensor",
                    redistribute(mesh(), Layout::replicated(shape(), mesh().shape())),
                    grad_placements);
}

DTensor from_local(const Tensor& shard, const DeviceMesh& mesh, const Placements& placements,
                   const FromLocalOptions& options) {
  refuse_local_values("from_local");
  const Layout layout = layout_around(shard, mesh, placements, options);
  detail::check_layout("from_local", layout, mesh, shard.dtype());
  DTensor x = wrap(mesh.is_member() ? shard.to(mesh.device())
                                    : Tensor::empty(detail::shard_shape(mesh, layout),
                                                    shard.dtype(), Device::meta),
                   mesh, layout);
  detail::watch_replicas("from_local", x);
  const bool as_stated =
      options.shape || layout == Layout(layout.shape(), mesh.shape(), placements);
  return as_stated ? detail::reporting(placements, x) : x;
}

DTensor from_local(const DTensor& shard, const DeviceMesh& mesh, const Placements& placements,
                   const FromLocalOptions& options) {
  if (shard.mesh().size() != 1 || !shard.mesh().is_member()) {
    fail(
        "from_local: the piece is on {}, not on this rank's own mesh; use to_local, or "
        "redistribute",
        shard.mesh());
  }
  DTensor x = from_local(state_of(shard).shard, mesh, placements, options);
  kFromLocal.adopt({shard}, {mesh, x.layout()}, x);
  return x;
}

}  // namespace tessera
