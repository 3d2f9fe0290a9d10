#include "tessera/placements/dim_layout.h"

#include <mutex>

#include "tessera/base/detail/hash.h"
#include "tessera/placements/detail/partition.h"

namespace tessera::detail {

struct DimLayout::Cuts {
  Shape mesh_shape;
  std::vector<DimFactor> factors;
  uint64_t hash;

  /// The indices at each coordinate, in the order of `position_along`. They are kept once a window
  /// has needed them, or the n windows of a `cat` would each walk through all n runs.
  std::shared_ptr<const std::vector<Runs>> pieces() const {
    const std::lock_guard lock(mutex);
    if (kept) return kept;
    auto made = std::make_shared<const std::vector<Runs>>(tabulate(mesh_shape, factors).pieces);
    int64_t runs = 0;
    for (const Runs& piece : *made) runs += piece.run_count();
    // Few runs are as quickly made again, and a very fine pattern would take too much memory.
    if (runs > 8 * std::ssize(*made) && runs <= int64_t{1} << 22) kept = made;
    return made;
  }

  mutable std::mutex mutex = {};
  mutable std::shared_ptr<const std::vector<Runs>> kept = {};
};

Runs Window::positions_in(const Runs& indices) const {
  const int64_t stride = std::abs(step);
  const auto first_from = [&](int64_t distance) {
    return distance <= 0 ? 0 : std::min(count, (distance - 1) / stride + 1);
  };
  const int64_t last = start + (count - 1) * step;
  std::vector<Run> positions;
  for (const Run run : indices.within({std::min(start, last), std::max(start, last) + 1})) {
    positions.push_back(
        step > 0 ? Run{first_from(run.begin - start), first_from(run.end - start)}
                 : Run{first_from(start - run.end + 1), first_from(start - run.begin + 1)});
  }
  return Runs::merge(std::move(positions));
}

Runs Window::image(const Runs& positions) const {
  std::vector<Run> runs;
  for (const Run run : positions) {
    if (step == 1) {
      runs.push_back({start + run.begin, start + run.end});
    } else if (step == -1) {
      runs.push_back({start - run.end + 1, start - run.begin + 1});
    } else {
      for (int64_t i = run.begin; i < run.end; ++i) {
        runs.push_back({start + i * step, start + i * step + 1});
      }
    }
  }
  return Runs::merge(std::move(runs));
}

DimLayout::DimLayout(const Shape& mesh_shape, std::vector<DimFactor> factors) {
  set_factors(mesh_shape, normal_form(mesh_shape, std::move(factors)));
}

DimLayout::DimLayout(const Shape& mesh_shape, int64_t extent, MeshDimSet dims,
                     const std::function<Runs(const Coordinate&)>& indices)
    : extent_(extent) {
  Partition partition{mesh_shape, extent, {}, {}};
  for (const int dim : dims.list()) {
    if (mesh_shape[dim] > 1) partition.dims |= MeshDimSet::of(dim);
  }
  if (extent == 0 || partition.dims.empty()) return;
  for_each_along(mesh_shape, partition.dims, origin(mesh_shape),
                 [&](const Coordinate& at) { partition.pieces.push_back(indices(at)); });
  set_factors(mesh_shape, normal_form(partition));
}

void DimLayout::set_factors(const Shape& mesh_shape, std::vector<DimFactor> normal_form) {
  extent_ = extent_of(normal_form);
  mesh_dims_ = mesh_dims_of(normal_form);
  if (!is_cut()) return;
  uint64_t hash = 0;
  for (const DimFactor& factor : normal_form) {
    hash = mix(hash, factor.size);
    for (const Cut& cut : factor.cuts) hash = mix(mix(hash, cut.mesh_dim), cut.split.hash());
  }
  cuts_ = std::shared_ptr<const Cuts>(new Cuts{mesh_shape, std::move(normal_form), hash});
}

std::span<const DimFactor> DimLayout::factors() const {
  return cuts_ ? cuts_->factors : std::span<const DimFactor>();
}

std::vector<DimFactor> DimLayout::copy_factors() const {
  return cuts_ ? cuts_->factors : std::vector<DimFactor>{{extent_, {}}};
}

Runs DimLayout::indices(const Coordinate& at) const {
  return cuts_ ? indices_of(cuts_->mesh_shape, cuts_->factors, at) : Runs::range(0, extent_);
}

int64_t DimLayout::size(const Coordinate& at) const {
  if (!cuts_) return extent_;
  int64_t size = 1;
  for (const DimFactor& factor : cuts_->factors) {
    size *= indices_of(cuts_->mesh_shape, factor, at).size();
  }
  return size;
}

bool DimLayout::contains(const DimLayout& other) const {
  if (!is_cut() || *this == other) return true;
  // An index lies at one coordinate of each cutting mesh dim, and at all those of the others.
  if (!other.mesh_dims_.contains(mesh_dims_)) return false;
  if (factors().size() == 1 && other.factors().size() == 1) {
    const std::vector<Cut>& own = factors()[0].cuts;
    if (std::equal(own.begin(), own.end(), other.factors()[0].cuts.begin())) return true;
  }
  bool all = true;
  const Shape& mesh = cuts_->mesh_shape;
  for_each_along(mesh, other.mesh_dims_, origin(mesh), [&](const Coordinate& at) {
    all = all && intersect(indices(at), other.indices(at)).size() == other.size(at);
  });
  return all;
}

DimLayout DimLayout::keeping(MeshDimSet dims) const {
  if (dims.contains(mesh_dims_)) return *this;
  if ((dims & mesh_dims_).empty()) return DimLayout(extent_);
  std::vector<DimFactor> kept;
  for (const DimFactor& factor : cuts_->factors) {
    kept.push_back({factor.size, {}});
    bool dropped = false;
    for (const Cut& cut : factor.cuts) {
      if (!dims.contains(cut.mesh_dim)) {
        dropped = true;
      } else {
        const bool still_fits = !dropped || cut.split.kind() == Split::Kind::zigzag;
        kept.back().cuts.push_back({cut.mesh_dim, still_fits ? cut.split : Split::chunks()});
      }
    }
  }
  return {cuts_->mesh_shape, std::move(kept)};
}

DimLayout DimLayout::cut_by(const Shape& mesh_shape, int mesh_dim) const {
  std::vector<DimFactor> factors = copy_factors();
  std::ranges::max_element(factors, [](const DimFactor& a, const DimFactor& b) {
    return a.size < b.size;
  })->cuts.push_back({mesh_dim, Split::chunks()});
  return {mesh_shape, std::move(factors)};
}

DimLayout DimLayout::cut_by(const Shape& mesh_shape, MeshDimSet dims) const {
  DimLayout layout = *this;
  for (const int dim : dims.list()) layout = layout.cut_by(mesh_shape, dim);
  return layout;
}

DimLayout DimLayout::window(const Window& window) const {
  if (!is_cut()) return DimLayout(window.count);
  if (window.count == extent_ && window.step == 1) return *this;
  const Shape& mesh = cuts_->mesh_shape;
  const std::shared_ptr<const std::vector<Runs>> pieces = cuts_->pieces();
  return {mesh, window.count, mesh_dims_, [&](const Coordinate& at) {
            return window.positions_in((*pieces)[position_along(mesh, mesh_dims_, at)]);
          }};
}

DimLayout DimLayout::with_pieces_of_at_most(int64_t count) const {
  if (!is_cut()) return DimLayout(std::min(count, extent_));
  const Shape& mesh = cuts_->mesh_shape;
  std::vector<int64_t> starts = {0};
  for_each_along(mesh, mesh_dims_, origin(mesh), [&](const Coordinate& at) {
    starts.push_back(starts.back() + std::min(count, size(at)));
  });
  return {mesh, starts.back(), mesh_dims_, [&](const Coordinate& at) {
            const int64_t i = position_along(mesh, mesh_dims_, at);
            return Runs::range(starts[i], starts[i + 1]);
          }};
}

DimLayout DimLayout::merge(const DimLayout& outer, const DimLayout& inner) {
  if (!outer.is_cut() && !inner.is_cut()) return DimLayout(outer.extent_ * inner.extent_);
  std::vector<DimFactor> factors = outer.copy_factors();
  for (DimFactor& factor : inner.copy_factors()) factors.push_back(std::move(factor));
  return {(outer.is_cut() ? outer : inner).cuts_->mesh_shape, std::move(factors)};
}

std::optional<std::pair<DimLayout, DimLayout>> DimLayout::unmerge(int64_t inner) const {
  if (!is_cut()) return std::pair(DimLayout(extent_ / inner), DimLayout(inner));
  const Shape& mesh = cuts_->mesh_shape;
  const std::span<const DimFactor> all = cuts_->factors;
  // Only the factors [begin, end) lie across the boundary, and only they are written out.
  size_t end = all.size();
  while (end > 1 && inner % all[end - 1].size == 0) inner /= all[--end].size;
  size_t begin = end - 1;
  while (extent_of(all.subspan(begin, end - begin)) % inner != 0) --begin;
  const auto sides = factorize(tabulate(mesh, all.subspan(begin, end - begin)), inner);
  if (!sides) return std::nullopt;
  std::vector<DimFactor> outside(all.begin(), all.begin() + static_cast<int64_t>(begin));
  for (DimFactor& factor : normal_form(sides->first)) outside.push_back(std::move(factor));
  std::vector<DimFactor> inside = normal_form(sides->second);
  inside.insert(inside.end(), all.begin() + static_cast<int64_t>(end), all.end());
  return std::pair(DimLayout(mesh, std::move(outside)), DimLayout(mesh, std::move(inside)));
}

uint64_t DimLayout::hash() const { return cuts_ ? cuts_->hash : extent_; }

bool operator==(const DimLayout& a, const DimLayout& b) {
  if (a.extent_ != b.extent_ || a.mesh_dims_ != b.mesh_dims_) return false;
  return a.cuts_ == b.cuts_ || (a.hash() == b.hash() && a.cuts_->factors == b.cuts_->factors);
}

}  // namespace tessera::detail
