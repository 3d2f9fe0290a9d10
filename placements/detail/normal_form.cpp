#include <deque>

#include "tessera/base/rank_context.h"
#include "tessera/placements/detail/partition.h"

namespace tessera::detail {
namespace {

/// The pieces that the mesh dims `order` make on their own, in row-major order of that list.
std::vector<Runs> coarsen(const Partition& partition, const Dims& order) {
  const Shape& mesh = partition.mesh_shape;
  const Shape sizes = pick(mesh, order);
  std::vector<std::vector<Run>> runs(numel(sizes));
  size_t index = 0;
  for_each_along(mesh, partition.dims, origin(mesh), [&](const Coordinate& at) {
    std::vector<Run>& own = runs[ravel(pick(at, order), sizes)];
    own.insert(own.end(), partition.pieces[index].begin(), partition.pieces[index].end());
    ++index;
  });
  std::vector<Runs> pieces;
  pieces.reserve(runs.size());
  for (std::vector<Run>& own : runs) pieces.push_back(Runs::merge(std::move(own)));
  return pieces;
}

/// The plainest split that divides each of `wholes` into its `pieces`.
Split plainest_split(const std::vector<Runs>& wholes, const std::vector<Runs>& pieces) {
  const auto parts = static_cast<int64_t>(pieces.size() / wholes.size());
  const auto gives_pieces = [&](const Split& split) {
    for (int64_t i = 0; i < std::ssize(pieces); ++i) {
      if (split.piece(wholes[i / parts], i / parts, parts, i % parts) != pieces[i]) return false;
    }
    return true;
  };
  if (gives_pieces(Split::chunks())) return Split::chunks();
  std::vector<int64_t> sizes;
  sizes.reserve(pieces.size());
  for (const Runs& piece : pieces) sizes.push_back(piece.size());
  for (const Split& split : {Split::sizes(std::move(sizes)), Split::zigzag()}) {
    if (gives_pieces(split)) return split;
  }
  return Split::runs(pieces);
}

/// The partition as one factor. At each level the mesh dim with the plainest split cuts next.
///
/// On a mesh [2, 2], let (0, 0), (0, 1), (1, 0) and (1, 1) hold {0}, {2}, {1} and {3}. Mesh dim 0
/// alone makes {0 2} and {1 3}, which are no chunks. Mesh dim 1 makes the chunks {0 1} and {2 3},
/// so it cuts first, and mesh dim 0 then cuts each of those in chunks.
DimFactor nest(const Partition& partition) {
  DimFactor factor{partition.extent, {}};
  Dims order;
  std::vector<Runs> wholes = {Runs::range(0, partition.extent)};
  while (order.size() < partition.dims.size()) {
    std::optional<Cut> best;
    std::vector<Runs> best_pieces;
    for (const int mesh_dim : (partition.dims - MeshDimSet::of(order)).list()) {
      Dims longer = order;
      longer.push_back(mesh_dim);
      std::vector<Runs> pieces = coarsen(partition, longer);
      Split split = plainest_split(wholes, pieces);
      if (best && split.kind() >= best->split.kind()) continue;
      best = {mesh_dim, std::move(split)};
      best_pieces = std::move(pieces);
      if (best->split.kind() == Split::Kind::chunks) break;
    }
    factor.cuts.push_back(best.value());
    order.push_back(factor.cuts.back().mesh_dim);
    wholes = std::move(best_pieces);
  }
  return factor;
}

bool lists_runs(const DimFactor& factor) {
  return std::ranges::any_of(factor.cuts,
                             [](const Cut& cut) { return cut.split.kind() == Split::Kind::runs; });
}

int64_t run_count(const Partition& partition) {
  int64_t count = 0;
  for (const Runs& piece : partition.pieces) count += piece.run_count();
  return count;
}

bool is_default(const DimFactor& factor) {
  int previous = -1;
  for (const Cut& cut : factor.cuts) {
    if (cut.split.kind() != Split::Kind::chunks || cut.mesh_dim < previous) return false;
    previous = cut.mesh_dim;
  }
  return true;
}

}  // namespace

std::vector<DimFactor> normal_form(const Partition& partition) {
  DimFactor single = nest(partition);
  if (!lists_runs(single)) return {std::move(single)};
  // The widest inner factor that needs no runs, or else the narrowest that is cut. Each row of a
  // cut inner factor has runs of its own, so there are no more rows than runs.
  std::optional<std::pair<Partition, Partition>> found;
  const int64_t most_rows = run_count(partition);
  for (int64_t rows = 2; rows <= most_rows && rows < partition.extent; ++rows) {
    if (partition.extent % rows != 0) continue;
    auto sides = factorize(partition, partition.extent / rows);
    if (!sides || sides->second.dims.empty()) continue;
    found = std::move(sides);
    if (!lists_runs(nest(found->second))) break;
  }
  if (!found) return {std::move(single)};
  std::vector<DimFactor> factors = normal_form(found->first);
  for (DimFactor& factor : normal_form(found->second)) factors.push_back(std::move(factor));
  return factors;
}

namespace {

std::vector<DimFactor> normal_form_by_tables(const Shape& mesh_shape,
                                             const std::vector<DimFactor>& factors) {
  // Writing out [10^7, 2] with a cut on the 2 would take more memory than the data. So factors are
  // only joined, from the inside, while the runs stay few. Two descriptions of so fine a pattern
  // may then compare unequal, which costs an exchange of no bytes.
  const int64_t most_runs = 4096 + 4 * group_size(mesh_shape, mesh_dims_of(factors));
  std::vector<DimFactor> normal;
  const std::span<const DimFactor> all = factors;
  for (size_t end = all.size(); end > 0;) {
    size_t begin = end;
    int64_t runs = 1;
    do {
      const bool whole_inside = runs == 1;
      runs = whole_inside ? run_count(tabulate(mesh_shape, all.subspan(begin - 1, 1)))
                          : runs * all[begin - 1].size;
      if (!whole_inside && runs > most_runs) break;
    } while (--begin > 0);
    const std::vector<DimFactor> joined =
        normal_form(tabulate(mesh_shape, all.subspan(begin, end - begin)));
    normal.insert(normal.begin(), joined.begin(), joined.end());
    end = begin;
  }
  return normal;
}

/// The latest of those. Each visits every rank that cuts, and a model's layers ask for the same.
std::vector<DimFactor> remembered_normal_form(const Shape& mesh_shape,
                                              std::vector<DimFactor> factors) {
  struct Known {
    Shape mesh_shape;
    std::vector<DimFactor> factors;
    std::vector<DimFactor> normal;
  };
  constexpr size_t kMostKnown = 64;
  auto& latest = RankContext::current().state<std::deque<Known>>();
  for (const Known& known : latest) {
    if (known.mesh_shape == mesh_shape && known.factors == factors) return known.normal;
  }
  std::vector<DimFactor> normal = normal_form_by_tables(mesh_shape, factors);
  latest.push_front({mesh_shape, std::move(factors), normal});
  if (latest.size() > kMostKnown) latest.pop_back();
  return normal;
}

}  // namespace

std::vector<DimFactor> normal_form(const Shape& mesh_shape, std::vector<DimFactor> factors) {
  for (DimFactor& factor : factors) {
    std::erase_if(factor.cuts, [&](const Cut& cut) { return mesh_shape[cut.mesh_dim] == 1; });
  }
  if (extent_of(factors) == 0) return {{0, {}}};
  if (factors.size() == 1 && is_default(factors[0])) return factors;
  constexpr int64_t kManyRanks = 64;
  return group_size(mesh_shape, mesh_dims_of(factors)) < kManyRanks
             ? normal_form_by_tables(mesh_shape, factors)
             : remembered_normal_form(mesh_shape, std::move(factors));
}

}  // namespace tessera::detail
