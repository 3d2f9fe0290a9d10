#include "tessera/tensor/detail/printing.h"

#include <ostream>

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/tensor_state.h"

namespace tessera {
namespace {

/// The elements of `x` that are printed. Each stays on its rank, and nothing is reduced yet.
DTensor printed_part(const DTensor& x) {
  const Selection printed = detail::printed_indices(x.shape());
  if (shape_of(printed) == x.shape()) return x;
  const Layout& layout = x.layout();
  std::vector<detail::DimLayout> dims;
  for (int dim = 0; dim < x.ndim(); ++dim) {
    const detail::DimLayout& whole = layout.dims()[dim];
    dims.emplace_back(
        layout.mesh_shape(), printed[dim].size(), whole.mesh_dims(),
        [&](const Coordinate& at) { return printed[dim].positions_of(whole.indices(at)); });
  }
  return detail::wrap(x.local().select(positions_of(x.local_indices(), printed)), x.mesh(),
                      Layout(layout.mesh_shape(), std::move(dims), layout.pending()));
}

}  // namespace

std::string to_string(const DTensor& x) {
  if (!x.defined()) return "undefined";
  if (detail::shard_device(x.mesh()) == Device::meta) {
    return detail::text("{}{} as {} on {}", x.dtype(), x.shape(), x.placements(), x.mesh());
  }
  detail::refuse_capture("print", "it reads a value; return the tensor, and read it afterwards");
  return detail::text("{} as {} on {}",
                      detail::tensor_text(printed_part(x).values("print"), x.shape()),
                      x.placements(), x.mesh());
}

std::ostream& operator<<(std::ostream& out, const DTensor& x) { return out << to_string(x); }

}  // namespace tessera
