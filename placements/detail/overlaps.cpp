#include "tessera/placements/detail/overlaps.h"

#include "tessera/base/detail/hash.h"

namespace tessera::detail {

std::vector<Overlap> overlaps(const Layout& layout, const Selection& shard, const Coordinate& at,
                              MeshDimSet varied) {
  const Shape& mesh = layout.mesh_shape();
  std::vector<Overlap> found;
  for_each_along(mesh, varied - layout.cut_dims(), at, [&](const Coordinate& replica) {
    found.push_back({replica, {}});
  });
  for (int dim = 0; dim < layout.ndim(); ++dim) {
    const MeshDimSet cutting = layout.cut_dims(dim) & varied;
    const Dims cutting_list = cutting.list();
    std::vector<Overlap> longer;
    for_each_along(mesh, cutting, at, [&](const Coordinate& holder) {
      const Runs positions = shard[dim].positions_of(layout.dims()[dim].indices(holder));
      if (positions.empty()) return;
      for (Overlap overlap : found) {
        for (const int mesh_dim : cutting_list) overlap.at[mesh_dim] = holder[mesh_dim];
        overlap.positions.push_back(positions);
        longer.push_back(std::move(overlap));
      }
    });
    found = std::move(longer);
  }
  return found;
}

MeshDimSet moving_dims(const Layout& source, const Layout& target) {
  MeshDimSet moving;
  if (numel(source.shape()) == 0) return moving;
  for (int dim = 0; dim < source.ndim(); ++dim) {
    const DimLayout& have = source.dims()[dim];
    const DimLayout& want = target.dims()[dim];
    if (have.contains(want)) continue;
    // Leading cuts whose pieces already hold the target's take no part.
    MeshDimSet unmoved;
    for (const DimFactor& factor : have.factors()) {
      for (const Cut& cut : factor.cuts) {
        const MeshDimSet more = unmoved | MeshDimSet::of(cut.mesh_dim);
        if (!want.mesh_dims().contains(more) || !have.keeping(more).contains(want)) break;
        unmoved = more;
      }
    }
    moving |= have.mesh_dims() - unmoved;
  }
  return moving;
}

double mean_held(const Layout& layout) {
  return static_cast<double>(numel(layout.shape())) /
         static_cast<double>(group_size(layout.mesh_shape(), layout.cut_dims()));
}

double mean_lacking(const Layout& source, const Layout& target) {
  constexpr int64_t kSample = 256;
  const Shape& mesh = source.mesh_shape();
  const Dims dims = (source.cut_dims() | target.cut_dims()).list();
  const Shape sizes = pick(mesh, dims);
  const int64_t ranks = numel(sizes);
  const int64_t count = std::min(ranks, kSample);
  double kept = 0;
  Coordinate at = origin(mesh);
  for (int64_t i = 0; i < count; ++i) {
    const Coordinate drawn =
        unravel(ranks <= kSample ? i : static_cast<int64_t>(mix(0, i) % ranks), sizes);
    for (int j = 0; j < dims.size(); ++j) at[dims[j]] = drawn[j];
    double common = 1;
    for (int dim = 0; common > 0 && dim < source.ndim(); ++dim) {
      const DimLayout& have = source.dims()[dim];
      const DimLayout& want = target.dims()[dim];
      common *= static_cast<double>(!have.is_cut() || have == want ? want.size(at)
                                    : !want.is_cut()
                                        ? have.size(at)
                                        : intersect(have.indices(at), want.indices(at)).size());
    }
    kept += common;
  }
  return std::max(0.0, mean_held(target) - kept / static_cast<double>(count));
}

}  // namespace tessera::detail
