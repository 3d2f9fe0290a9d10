#include "tessera/dtensor/detail/layout_of_pieces.h"

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

/// The mesh dims whose placements cut `dim`, in the order in which they cut.
Dims cutting(const Placements& placements, int dim, int ndim) {
  Dims dims;
  for (int mesh_dim = 0; mesh_dim < std::ssize(placements); ++mesh_dim) {
    const Shard* shard = placements[mesh_dim].shard();
    if (!shard || (shard->dim != dim && shard->dim != dim - ndim)) continue;
    int position = dims.size();
    while (position > 0 && placements[dims[position - 1]].shard()->order > shard->order) --position;
    dims.insert(position, mesh_dim);
  }
  return dims;
}

bool is_plain(const Shard& shard) {
  return shard.split == Split::chunks() && shard.outer == 1 && shard.inner == 1;
}

}  // namespace

Layout layout_of_pieces(std::string_view op, const std::vector<TensorType>& pieces,
                        const DeviceMesh& mesh, const Placements& placements) {
  const TensorType& first = pieces[0];
  for (int i = 0; i < mesh.size(); ++i) {
    if (!pieces[i].defined) {
      fail("{}: rank {} passes an undefined tensor; an empty piece has an extent of 0", op,
           mesh.ranks()[i]);
    }
    if (pieces[i].dtype != first.dtype || pieces[i].shape.size() != first.shape.size()) {
      fail(
          "{}: rank {} passes {}{}, but rank {} passes {}{}; pieces need the same dtype and number "
          "of dims",
          op, mesh.ranks()[0], first.dtype, first.shape, mesh.ranks()[i], pieces[i].dtype,
          pieces[i].shape);
    }
  }
  // The wrong number of placements is refused with the usual words.
  if (std::ssize(placements) != mesh.ndim()) return {first.shape, mesh.shape(), placements, op};

  // Along a dim with plain cuts, the pieces follow one another in the order of those cuts.
  const int ndim = first.shape.size();
  Shape shape;
  std::vector<std::vector<int64_t>> starts(ndim, {0});
  for (int dim = 0; dim < ndim; ++dim) {
    const Dims order = cutting(placements, dim, ndim);
    const Shape parts = pick(mesh.shape(), order);
    for (int64_t i = 0; i < numel(parts); ++i) {
      Coordinate at = origin(mesh.shape());
      const Coordinate along = unravel(i, parts);
      for (int j = 0; j < order.size(); ++j) at[order[j]] = along[j];
      starts[dim].push_back(starts[dim].back() + pieces[ravel(at, mesh.shape())].shape[dim]);
    }
    shape.push_back(starts[dim].back());
  }
  const Layout stated(shape, mesh.shape(), placements, op);
  std::vector<DimLayout> dims = stated.dims();
  for (int dim = 0; dim < ndim; ++dim) {
    const Dims order = cutting(placements, dim, ndim);
    if (!std::ranges::all_of(order, [&](int m) { return is_plain(*placements[m].shard()); })) {
      continue;
    }
    dims[dim] =
        DimLayout(mesh.shape(), shape[dim], MeshDimSet::of(order), [&](const Coordinate& at) {
          const int64_t i = position_along(mesh.shape(), order, at);
          return Runs::range(starts[dim][i], starts[dim][i + 1]);
        });
  }
  Layout layout(mesh.shape(), std::move(dims), stated.pending());
  for (int i = 0; i < mesh.size(); ++i) {
    const Shape expected = layout.local_shape(unravel(i, mesh.shape()));
    if (pieces[i].shape != expected) {
      fail(
          "{}: rank {} passes the shape {}, but beside the others' pieces (rank {} has {}) {} "
          "gives it {}",
          op, mesh.ranks()[i], pieces[i].shape, mesh.ranks()[0], first.shape, placements, expected);
    }
  }
  return layout;
}

}  // namespace tessera::detail
