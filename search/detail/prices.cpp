#include "tessera/search/detail/prices.h"

#include "tessera/base/detail/hash.h"

namespace tessera::detail {
namespace {

/// Cuts that follow a sliding window or a slice differ a little from chunks. If this share of the
/// indices stays, the engine is left to move the rest.
constexpr double kNearlyAll = 0.85;

MeshDimSet mesh_dims_in(uint32_t bits) {
  MeshDimSet dims;
  for (; bits != 0; bits &= bits - 1) dims |= MeshDimSet::of(std::countr_zero(bits));
  return dims;
}

bool are_nearly_equal(const DimLayout& a, const DimLayout& b, const Shape& mesh) {
  if (a == b || a.mesh_dims() != b.mesh_dims()) return a == b;
  int64_t common = 0;
  for_each_along(mesh, a.mesh_dims(), origin(mesh), [&](const Coordinate& at) {
    common += intersect(a.indices(at), b.indices(at)).size();
  });
  return static_cast<double>(common) >= kNearlyAll * static_cast<double>(a.extent());
}

bool is_first_piece_large(const DimLayout& dim, const Shape& mesh) {
  int64_t largest = 0;
  for_each_along(mesh, dim.mesh_dims(), origin(mesh),
                 [&](const Coordinate& at) { largest = std::max(largest, dim.size(at)); });
  return static_cast<double>(dim.size(origin(mesh)) + 1) >=
         kNearlyAll * static_cast<double>(largest);
}

}  // namespace

Prices::Prices(const Hardware& hardware, const DeviceMesh& mesh)
    : hardware_(hardware), mesh_(mesh), collective_time_(hardware, mesh.ranks()[0]) {}

const Prices::Known& Prices::know(const Layout& layout) {
  const auto [known, is_new] = layouts_.try_emplace(layout.identity());
  if (!is_new) return known->second;
  known->second = {layout, {}, numel(layout.local_shape(origin(mesh_.shape())))};
  for (const DimLayout& dim : layout.dims()) {
    auto [same, end] = dims_by_hash_.equal_range(dim.hash());
    while (same != end && dims_[same->second] != dim) ++same;
    if (same == end) {
      same = dims_by_hash_.emplace(dim.hash(), dims_.size());
      dims_.push_back(dim);
      is_balanced_.push_back(is_first_piece_large(dim, mesh_.shape()));
      kept_.emplace_back();
    }
    known->second.dims.push_back(same->second);
    known->second.is_balanced = known->second.is_balanced && is_balanced_[same->second];
  }
  return known->second;
}

MeshDimSet Prices::kept_along(int from, int to) {
  const DimLayout& a = dims_[from];
  const DimLayout& b = dims_[to];
  const uint32_t common = (a.mesh_dims() & b.mesh_dims()).bits();
  if (from == to || common == 0) return a.mesh_dims() & b.mesh_dims();
  if (std::ssize(kept_[from]) <= to) kept_[from].resize(dims_.size(), -1);
  int& kept = kept_[from][to];
  if (kept >= 0) return mesh_dims_in(kept);
  if (are_nearly_equal(a, b, mesh_.shape())) return mesh_dims_in(kept = static_cast<int>(common));
  kept = 0;
  for (uint32_t some = common; some != 0 && kept == 0; some = (some - 1) & common) {
    const DimLayout coarse = a.keeping(mesh_dims_in(some));
    if (coarse == b.keeping(mesh_dims_in(some)) && coarse.contains(a) && coarse.contains(b))
      kept = static_cast<int>(some);
  }
  return mesh_dims_in(kept);
}

MeshDimSet Prices::moving_dims(const Known& from, const Known& to) {
  MeshDimSet moving = from.layout.cut_dims();
  for (size_t dim = 0; dim < from.dims.size(); ++dim)
    moving = moving - kept_along(from.dims[dim], to.dims[dim]);
  return moving;
}

bool Prices::only_slices(const Known& from, const Known& to) {
  return to.layout.pending().dims.contains(from.layout.pending().dims) &&
         moving_dims(from, to).empty();
}

bool Prices::is_as_good(const Known& from, const Known& to) {
  return from.layout.cut_dims() == to.layout.cut_dims() && only_slices(from, to);
}

double Prices::redistribution(const Known& from, const Known& to, DType dtype) {
  if (&from == &to) return 0;
  const auto bytes = [&](const Known& known) {
    return static_cast<double>(known.local_elements * item_size(dtype));
  };
  const auto ranks = [&](MeshDimSet dims) {
    return static_cast<double>(group_size(mesh_.shape(), dims));
  };
  const MeshDimSet cuts = to.layout.cut_dims();
  const MeshDimSet open = from.layout.pending().dims - to.layout.pending().dims;
  const MeshDimSet sliced = cuts - from.layout.cut_dims() - open;
  const MeshDimSet moving = moving_dims(from, to);
  double seconds = 0;
  if (!open.empty()) {
    const double held = bytes(from) / ranks(sliced);
    seconds +=
        collective(CollectiveKind::reduce_scatter, open & cuts, held, dtype) +
        collective(CollectiveKind::all_reduce, open - cuts, held / ranks(open & cuts), dtype);
  }
  const CollectiveKind kind =
      (moving & cuts).empty() ? CollectiveKind::all_gather : CollectiveKind::all_to_all;
  seconds += collective(kind, moving, bytes(to), dtype);
  return seconds == 0 && !sliced.empty() ? kernel(2 * bytes(to)) : seconds;
}

double Prices::collective(CollectiveKind kind, MeshDimSet dims, double bytes, DType dtype) {
  if (dims.empty()) return 0;
  const auto whole = static_cast<int64_t>(bytes);
  // Small numbers would cancel in a hash, so each has bits of its own.
  const uint64_t key = mix(mix(0, whole), static_cast<uint64_t>(kind) << 16U | dims.bits() << 8U |
                                              static_cast<uint64_t>(dtype));
  const auto [known, is_new] = collectives_.try_emplace(key);
  if (!is_new) return known->second;
  const Communicator group = mesh_.communicator(dims);
  const bool reduces = kind == CollectiveKind::all_reduce || kind == CollectiveKind::reduce_scatter;
  const int64_t received =
      (whole - whole / group.size()) * (kind == CollectiveKind::all_reduce ? 2 : 1);
  return known->second = collective_time_.seconds_for({.name = to_string(kind),
                                                       .ranks = group.ranks(),
                                                       .peer = -1,
                                                       .received_bytes = received,
                                                       .whole_bytes = whole,
                                                       .dtype = dtype,
                                                       .rounds = reduces && is_inexact(dtype)});
}

double Prices::pass_over(double bytes) const {
  return bytes / hardware_.memory_bandwidth / hardware_.efficiency;
}

}  // namespace tessera::detail
