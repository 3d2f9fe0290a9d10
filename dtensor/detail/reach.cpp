#include "tessera/dtensor/detail/reach.h"

#include <algorithm>

namespace tessera::detail {
namespace {

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

/// The segment that starts at the index `at`, and is as long as it can be.
Segment segment_from(const Reach& reach, int64_t at, int64_t most) {
  const int64_t extent = reach.extent;
  if (reach.edge == PadMode::replicate || extent == 1) {
    if (at < 0) return {0, -at, 0, 0};
    return at < extent ? Segment{0, extent - at, at, 1} : Segment{0, most, extent - 1, 0};
  }
  const int64_t period = reach.edge == PadMode::reflect ? 2 * extent - 2 : extent;
  const int64_t phase = at - floor_div(at, period) * period;
  if (phase < extent) return {0, extent - phase, phase, 1};
  return {0, period - phase, period - phase, -1};
}

int64_t middle(const Reach& reach) { return floor_div(reach.first + reach.last, 2); }

/// The width of a window with its padding, in units of 1 / divisor.
int64_t allowance(const Reach& reach) {
  return std::abs(reach.last - reach.first) + std::abs(reach.first) + reach.divisor;
}

/// `from` with each boundary moved by `image`, which never decreases.
DimLayout with_moved_boundaries(const DimLayout& from, int64_t extent, int64_t slack,
                                const Shape& mesh, const std::function<int64_t(int64_t)>& image) {
  const MeshDimSet dims = from.mesh_dims();
  if (dims.empty() || extent == 0) return DimLayout(extent);
  const DimLayout source = in_single_runs(from, mesh);
  const auto boundary = [&](int64_t index) {
    if (index == 0 || index == source.extent()) return index == 0 ? 0 : extent;
    return std::clamp<int64_t>(image(index), 0, extent);
  };
  const DimLayout moved(mesh, extent, dims, [&](const Coordinate& at) {
    const Run held = only_run(source.indices(at));
    return Runs::range(boundary(held.begin), boundary(held.end));
  });
  if (moved == source) return moved;
  int64_t largest = 0;
  for_each_along(mesh, dims, origin(mesh),
                 [&](const Coordinate& at) { largest = std::max(largest, moved.size(at)); });
  const bool is_balanced = largest <= ceil_div(extent, group_size(mesh, dims)) + slack;
  return is_balanced ? moved : DimLayout(extent).cut_by(mesh, dims);
}

}  // namespace

Run reached(const Reach& reach, Run indices) {
  if (indices.size() == 0) return {};
  const int64_t begin = floor_div(indices.begin * reach.step + reach.first, reach.divisor);
  const int64_t last = floor_div((indices.end - 1) * reach.step + reach.last, reach.divisor);
  return {begin, std::max(begin, last + 1)};
}

Run Segment::span() const {
  const int64_t last = index + (count - 1) * step;
  return {std::min(index, last), std::max(index, last) + 1};
}

Segment Segment::within(Run indices) const {
  const Run own = span();
  const Run common{std::max(own.begin, indices.begin), std::min(own.end, indices.end)};
  if (common.size() <= 0) return {place, 0, index, step};
  if (step == 0) return *this;
  const int64_t start = step > 0 ? common.begin : common.end - 1;
  return {place + (start - index) * step, common.size(), start, step};
}

std::vector<Segment> segments_of(const Reach& reach, Run stretch) {
  Run shown = stretch;
  if (reach.edge == PadMode::zeros)
    shown = {std::max<int64_t>(stretch.begin, 0), std::min(stretch.end, reach.extent)};
  std::vector<Segment> segments;
  for (int64_t at = shown.begin; at < shown.end; at += segments.back().count) {
    Segment& next = segments.emplace_back(segment_from(reach, at, shown.end - at));
    next.place = at - stretch.begin;
    next.count = std::min(next.count, shown.end - at);
  }
  return segments;
}

Runs indices_in(const Reach& reach, Run stretch) {
  std::vector<Segment> segments = segments_of(reach, stretch);
  std::ranges::sort(segments, {}, [](const Segment& segment) { return segment.span().begin; });
  Runs all;
  int64_t covered = 0;
  for (const Segment& segment : segments) {
    const Run span = segment.span();
    if (span.end > covered) all.append({std::max(span.begin, covered), span.end});
    covered = std::max(covered, span.end);
  }
  return all;
}

DimLayout in_single_runs(const DimLayout& layout, const Shape& mesh) {
  bool is_scattered = false;
  for_each_along(mesh, layout.mesh_dims(), origin(mesh), [&](const Coordinate& at) {
    is_scattered = is_scattered || layout.indices(at).run_count() > 1;
  });
  return is_scattered ? DimLayout(layout.extent()).cut_by(mesh, layout.mesh_dims()) : layout;
}

DimLayout factor_following(const Reach& reach, const DimLayout& dim, int64_t extent,
                           const Shape& mesh) {
  return with_moved_boundaries(
      dim, extent, ceil_div(allowance(reach), reach.step), mesh,
      [&](int64_t index) { return -floor_div(middle(reach) - index * reach.divisor, reach.step); });
}

DimLayout dim_following(const Reach& reach, const DimLayout& factor, const Shape& mesh) {
  return with_moved_boundaries(
      factor, reach.extent, ceil_div(allowance(reach) + reach.step, reach.divisor), mesh,
      [&](int64_t index) { return floor_div(index * reach.step + middle(reach), reach.divisor); });
}

}  // namespace tessera::detail
