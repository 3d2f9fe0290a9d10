#include "tessera/base/runs.h"

#include "tessera/base/detail/format.h"

namespace tessera {
namespace {

/// Calls `visit(common, position)` for each run that `a` and `b` share, with its position in `a`.
template <class Visit>
void for_each_overlap(const Runs& a, const Runs& b, Visit visit) {
  const Run* x = a.begin();
  const Run* y = b.begin();
  int64_t before = 0;
  while (x != a.end() && y != b.end()) {
    const Run common{std::max(x->begin, y->begin), std::min(x->end, y->end)};
    if (common.size() > 0) visit(common, before + common.begin - x->begin);
    if (x->end <= y->end) {
      before += (x++)->size();
    } else {
      ++y;
    }
  }
}

}  // namespace

Runs::Runs(std::initializer_list<Run> ascending) {
  for (const Run run : ascending) append(run);
}

Runs Runs::merge(std::vector<Run> runs) {
  std::sort(runs.begin(), runs.end(), [](Run a, Run b) { return a.begin < b.begin; });
  Runs merged;
  for (const Run run : runs) merged.append(run);
  return merged;
}

void Runs::append(Run run) {
  if (run.end <= run.begin) return;
  const int64_t lowest = empty() ? 0 : runs_.back().end;
  if (run.begin < lowest) {
    detail::fail("Runs: {}:{} starts before {}; runs must ascend from 0 and not overlap", run.begin,
                 run.end, lowest);
  }
  if (!empty() && run.begin == lowest) {
    runs_.back().end = run.end;
  } else {
    runs_.push_back(run);
  }
  size_ += run.size();
}

std::vector<int64_t> Runs::to_vector() const {
  std::vector<int64_t> indices;
  indices.reserve(size_);
  for (const Run run : runs_) {
    for (int64_t i = run.begin; i < run.end; ++i) indices.push_back(i);
  }
  return indices;
}

Runs Runs::within(Run range) const {
  Runs inside;
  const Run* run = std::ranges::upper_bound(runs_, range.begin, {}, &Run::end);
  for (; run != end() && run->begin < range.end; ++run) {
    inside.append({std::max(run->begin, range.begin), std::min(run->end, range.end)});
  }
  return inside;
}

Runs Runs::take(const Runs& positions) const {
  Runs taken;
  const Run* own = begin();
  int64_t before = 0;
  for (Run wanted : positions) {
    while (wanted.size() > 0 && own != end()) {
      if (wanted.begin >= before + own->size()) {
        before += (own++)->size();
        continue;
      }
      const int64_t start = own->begin + wanted.begin - before;
      const int64_t count = std::min(wanted.size(), own->end - start);
      taken.append({start, start + count});
      wanted.begin += count;
    }
  }
  return taken;
}

Runs Runs::positions_of(const Runs& other) const {
  Runs positions;
  for_each_overlap(*this, other, [&](Run common, int64_t position) {
    positions.append({position, position + common.size()});
  });
  return positions;
}

Runs intersect(const Runs& a, const Runs& b) {
  Runs shared;
  for_each_overlap(a, b, [&](Run common, int64_t) { shared.append(common); });
  return shared;
}

std::string to_string(const Runs& runs) {
  std::vector<std::string> parts;
  for (const Run run : runs) parts.push_back(detail::text("{}:{}", run.begin, run.end));
  return parts.empty() ? "-" : detail::join(parts, "+");
}

Selection select_all(const Shape& shape) {
  Selection selection;
  selection.reserve(shape.size());
  for (const int64_t extent : shape) selection.push_back(Runs::range(0, extent));
  return selection;
}

Selection positions_of(const Selection& whole, const Selection& part) {
  if (whole.size() != part.size()) {
    detail::fail("positions_of: the selections have {} and {} dims", whole.size(), part.size());
  }
  Selection positions;
  positions.reserve(whole.size());
  for (size_t dim = 0; dim < whole.size(); ++dim)
    positions.push_back(whole[dim].positions_of(part[dim]));
  return positions;
}

Shape shape_of(const Selection& selection) {
  Shape shape;
  for (const Runs& runs : selection) shape.push_back(runs.size());
  return shape;
}

}  // namespace tessera
