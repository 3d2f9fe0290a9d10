// From the placements that users write to factors and cuts, and back.

#include "tessera/base/detail/format.h"
#include "tessera/placements/layout.h"

namespace tessera {
namespace {

using detail::Cut;
using detail::DimFactor;
using detail::DimLayout;
using detail::fail;

struct PlacedShard {
  int mesh_dim;
  const Shard* shard;
};

void check_splits(std::string_view op, const Shape& mesh_shape, const DimFactor& factor) {
  const auto is_chunks = [](const Cut& cut) { return cut.split.kind() == Split::Kind::chunks; };
  if (std::ranges::all_of(factor.cuts, is_chunks)) return;
  std::vector<Runs> wholes = {Runs::range(0, factor.size)};
  for (const Cut& cut : factor.cuts) {
    const int64_t parts = mesh_shape[cut.mesh_dim];
    cut.split.check(op, wholes, factor.size, parts);
    std::vector<Runs> pieces;
    for (int64_t i = 0; i < std::ssize(wholes) * parts; ++i) {
      pieces.push_back(cut.split.piece(wholes[i / parts], i / parts, parts, i % parts));
    }
    wholes = std::move(pieces);
  }
}

DimLayout lay_out_dim(std::string_view op, const Shape& mesh_shape, int64_t extent,
                      std::vector<PlacedShard> shards) {
  if (shards.empty()) return DimLayout(extent);
  std::ranges::stable_sort(shards, [](const PlacedShard& a, const PlacedShard& b) {
    return std::tuple(a.shard->outer, b.shard->inner, a.shard->order) <
           std::tuple(b.shard->outer, a.shard->inner, b.shard->order);
  });
  std::vector<DimFactor> factors;
  int64_t covered = 1;
  const Shard* previous = nullptr;
  for (const auto [mesh_dim, shard] : shards) {
    if (!previous || previous->outer != shard->outer || previous->inner != shard->inner) {
      if (shard->outer < 1 || shard->inner < 1 || extent % shard->outer != 0 ||
          extent / shard->outer % shard->inner != 0 || covered == 0 ||
          shard->outer % covered != 0) {
        fail("{}: {} does not name a factor of {} that lies apart from the other cut ones", op,
             Placement(*shard), extent);
      }
      if (shard->outer > covered) factors.push_back({shard->outer / covered, {}});
      factors.push_back({extent / shard->outer / shard->inner, {}});
      covered = extent / shard->inner;
    }
    factors.back().cuts.push_back({mesh_dim, shard->split});
    previous = shard;
  }
  if (previous->inner > 1) factors.push_back({previous->inner, {}});
  for (const DimFactor& factor : factors) check_splits(op, mesh_shape, factor);
  return {mesh_shape, std::move(factors)};
}

Layout lay_out(std::string_view op, const Shape& shape, const Shape& mesh_shape,
               const Placements& placements) {
  detail::check_shape(op, shape);
  if (mesh_shape.size() > kMaxMeshDims ||
      std::ranges::any_of(mesh_shape, [](int64_t size) { return size < 1; })) {
    fail("{}: a mesh has up to {} dims, each of size 1 or more, not {}", op, kMaxMeshDims,
         mesh_shape);
  }
  if (std::ssize(placements) != mesh_shape.size()) {
    fail("{}: {} placements {} for the mesh {}; give one for each of its {} dims", op,
         placements.size(), placements, mesh_shape, mesh_shape.size());
  }
  Pending pending;
  std::vector<std::vector<PlacedShard>> shards(shape.size());
  for (int mesh_dim = 0; mesh_dim < mesh_shape.size(); ++mesh_dim) {
    if (const Shard* shard = placements[mesh_dim].shard()) {
      if (shard->dim < -shape.size() || shard->dim >= shape.size()) {
        fail("{}: {} names a dim that the shape {} does not have", op, placements[mesh_dim], shape);
      }
      shards[detail::wrap_dim(op, shard->dim, shape.size())].push_back({mesh_dim, shard});
    } else if (const Partial* partial = placements[mesh_dim].partial()) {
      if (!pending.empty() && pending.op != partial->op) {
        fail("{}: {} mixes reductions, which do not commute; use one kind of Partial", op,
             placements);
      }
      pending = {pending.dims | MeshDimSet::of(mesh_dim), partial->op};
    }
  }
  std::vector<DimLayout> dims;
  dims.reserve(shape.size());
  for (int dim = 0; dim < shape.size(); ++dim) {
    dims.push_back(lay_out_dim(op, mesh_shape, shape[dim], std::move(shards[dim])));
  }
  return {mesh_shape, std::move(dims), pending};
}

}  // namespace

Layout::Layout(const Shape& shape, const Shape& mesh_shape, const Placements& placements,
               std::string_view op)
    : Layout(lay_out(op, shape, mesh_shape, placements)) {}

Placements Layout::placements() const {
  Placements placements(mesh_shape().size());
  for (const int mesh_dim : pending().dims.list()) placements[mesh_dim] = Partial(pending().op);
  for (int dim = 0; dim < ndim(); ++dim) {
    int64_t outer = 1;
    for (const DimFactor& factor : dims()[dim].factors()) {
      const int64_t inner = shape()[dim] / outer / factor.size;
      int order = 0;
      int previous = -1;
      for (const Cut& cut : factor.cuts) {
        if (cut.mesh_dim < std::exchange(previous, cut.mesh_dim)) ++order;
        placements[cut.mesh_dim] = Shard(dim, cut.split).with_order(order).of_factor(outer, inner);
      }
      outer *= factor.size;
    }
  }
  return placements;
}

}  // namespace tessera
