#include "tessera/dtensor/detail/layout_ops.h"

#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/mesh/detail/mesh_state.h"

namespace tessera::detail {
namespace {

struct Dim {
  std::optional<int> dim;

  void describe(AttributeWriter& writer) const {
    if (dim) writer.for_kernel("dim", *dim);
  }
};

DTensor zeros_cut_like(const DTensor& x, std::optional<int> dim) {
  const Layout& layout = x.layout();
  const DTensor y =
      zeros_view(x.mesh(), dim ? Layout(layout.mesh_shape(), {layout.dims()[*dim]}, {}) : layout,
                 DType::uint8);
  state_of(y).provenance.part_since_seeding = state_of(x).provenance.part_since_seeding;
  return y;
}

const BuiltIn<Dim> kLike({.name = "like",
                          .composition = [](const Tensors& x, const Dim& a) -> Tensors {
                            return {zeros_cut_like(x[0], a.dim)};
                          }},
                         {.layout_operand = 0});

/// Its operand only gives the mesh.
const BuiltIn<StatedLayout> kStated(
    {.name = "layout",
     .composition = [](const Tensors& x, const StatedLayout& a) -> Tensors {
       const DeviceMesh& mesh = x[0].mesh();
       return {zeros_view(
           mesh, a.fits(mesh) ? a.layout : Layout::replicated(a.layout.shape(), mesh.shape()),
           DType::uint8)};
     }},
    {.layout_operand = 0});

struct Serving {
  std::string_view op;
  bool keeps_pending;

  void describe(AttributeWriter& /*writer*/) const {}
};

const BuiltIn<Serving> kLayOutLike(
    {.name = "redistribute_like",
     .gradient = pass_gradient,
     .uses = uses_nothing(),
     .composition = [](const Tensors& x, const Serving& a) -> Tensors {
       return {lay_out(a.op, x[0], x[1].mesh(), x[1].layout(), a.keeps_pending)};
     }},
    {.role = Role::redistribution, .layout_operand = 1});

}  // namespace

DTensor like(const DTensor& x, std::optional<int> dim) {
  // Only a capture or a plan has a use for the op.
  if (x.defined() && current_capture() == nullptr && !state_of(x).site)
    return zeros_cut_like(x, dim);
  return kLike({x}, {dim});
}

DTensor like(const DeviceMesh& mesh, const Layout& layout) {
  if (current_capture() == nullptr) return zeros_view(mesh, layout, DType::uint8);
  return kStated({zeros_view(mesh, grid_of(mesh).scalar_layout, DType::uint8)}, {layout});
}

DTensor lay_out(std::string_view op, const DTensor& x, const DeviceMesh& mesh, const Layout& layout,
                bool keeps_pending) {
  const Layout target = keeps_pending ? layout : layout.reduced();
  if (x.mesh() != mesh) return moved(op, x, mesh, target);
  return wrap(shard_in(op, x, target), mesh, target);
}

DTensor laid_out_like(std::string_view op, const DTensor& x, const DTensor& model,
                      bool keeps_pending) {
  return kLayOutLike({x, model}, {op, keeps_pending});
}

}  // namespace tessera::detail
