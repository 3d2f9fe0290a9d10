#include "tessera/inspect/detail/sketch.h"

#include <numeric>

#include "tessera/base/detail/format.h"
#include "tessera/inspect/detail/table.h"

namespace tessera::detail {
namespace {

std::string list_ranks(const std::vector<int>& ranks, std::string_view separator) {
  if (ranks.size() <= 4) return join(ranks, separator);
  return text("{1}{0}{2}{0}…{0}{3}", separator, ranks[0], ranks[1], ranks.back());
}

class Sketcher {
 public:
  Sketcher(const Layout& layout, const std::vector<int>& ranks, size_t most_bands)
      : layout_(layout), mesh_(layout.mesh_shape()), ranks_(ranks), most_bands_(most_bands) {}

  Sketch sketch(const std::string& title) const {
    Sketch sketch{printable_text(title)};
    if (numel(layout_.shape()) == 0) {
      sketch.notes.emplace_back("It has no elements.");
      return sketch;
    }
    // The last cut dims, then the last others.
    std::vector<int> dims(layout_.ndim());
    std::iota(dims.rbegin(), dims.rend(), 0);
    std::ranges::stable_partition(dims, [this](int dim) { return is_cut(dim); });
    if (dims.size() < 2) {
      sketch.grids.push_back(grid(-1, dims.empty() ? -1 : 0));
    } else {
      sketch.grids.push_back(grid(std::min(dims[0], dims[1]), std::max(dims[0], dims[1])));
    }
    for (size_t i = dims.size(); i-- > 2;) {
      if (is_cut(dims[i])) sketch.grids.push_back(grid(-1, dims[i]));
    }
    if (sketch.grids.size() > 1) sketch.notes.emplace_back("A rank holds where its parts cross.");
    if (const Pending& pending = layout_.pending(); !pending.empty()) {
      sketch.notes.push_back(text("Ranks joined by + hold terms of a pending {}.", pending.op));
    }
    describe_shards(sketch);
    return sketch;
  }

 private:
  /// A band, and a coordinate that holds it.
  struct Held {
    Run run;
    Coordinate at;
  };

  bool is_cut(int dim) const { return !layout_.cut_dims(dim).empty(); }
  MeshDimSet cuts(int dim) const { return dim < 0 ? MeshDimSet() : layout_.cut_dims(dim); }

  std::vector<Held> bands(int dim, Sketch::Side& side) const {
    std::vector<Held> all;
    for_each_along(mesh_, cuts(dim), origin(mesh_), [&](const Coordinate& at) {
      for (const Run run : dim < 0 ? Runs::range(0, 1) : layout_.dims()[dim].indices(at)) {
        all.push_back({run, at});
      }
    });
    std::ranges::sort(all, [](const Held& a, const Held& b) { return a.run.begin < b.run.begin; });
    if (all.size() > most_bands_) {
      side.elided = static_cast<int>(most_bands_) - 3;
      all[side.elided].run.end = all[all.size() - 2].run.begin;
      all.erase(all.begin() + side.elided + 1, all.end() - 2);
    }
    if (dim >= 0) side.name = text("dim {}", dim);
    for (const Held& held : all) side.bands.push_back(held.run);
    return all;
  }

  /// The ranks that agree with `at` along `fixed`; all of them if they are `most` or fewer.
  std::string holders(const Coordinate& at, MeshDimSet fixed, size_t most) const {
    const MeshDimSet terms = layout_.pending().dims;
    std::vector<std::string> copies;
    for_each_along(mesh_, MeshDimSet::all(mesh_.size()) - fixed - terms, at,
                   [&](const Coordinate& copy) {
                     std::vector<int> ranks;
                     for_each_along(mesh_, terms, copy, [&](const Coordinate& term) {
                       ranks.push_back(ranks_[ravel(term, mesh_)]);
                     });
                     copies.push_back(list_ranks(ranks, "+"));
                   });
    if (copies.size() > (terms.empty() ? most : most / 2)) {
      const bool is_short = terms.empty() && copies[1].size() < 3;
      return is_short ? text("{}, {}, …", copies[0], copies[1]) : text("{}, …", copies[0]);
    }
    return join(copies);
  }

  Sketch::Grid grid(int row_dim, int column_dim) const {
    Sketch::Grid grid;
    const std::vector<Held> rows = bands(row_dim, grid.rows);
    const std::vector<Held> columns = bands(column_dim, grid.columns);
    const MeshDimSet fixed = cuts(row_dim) | cuts(column_dim);
    // Few columns leave room for more names, without which a strip could not be crossed.
    const size_t most = std::max<size_t>(16 / columns.size(), 4);
    for (int row = 0; row < std::ssize(rows); ++row) {
      for (int column = 0; column < std::ssize(columns); ++column) {
        Coordinate at = rows[row].at;
        for (const int dim : cuts(column_dim).list()) at[dim] = columns[column].at[dim];
        const bool is_elided = row == grid.rows.elided || column == grid.columns.elided;
        grid.cells.push_back(
            is_elided ? Sketch::Cell{"…", -1}
                      : Sketch::Cell{holders(at, fixed, most), position_along(mesh_, fixed, at)});
      }
    }
    return grid;
  }

  void describe_shards(Sketch& sketch) const {
    constexpr size_t kMostShapes = 4;
    std::vector<int> empty;
    std::vector<Shape> shapes;
    for (size_t i = 0; i < ranks_.size(); ++i) {
      const Shape shape = layout_.local_shape(unravel(static_cast<int64_t>(i), mesh_));
      if (numel(shape) == 0) {
        empty.push_back(ranks_[i]);
      } else if (shapes.size() <= kMostShapes && std::ranges::count(shapes, shape) == 0) {
        shapes.push_back(shape);
      }
    }
    if (!empty.empty()) {
      sketch.empty_ranks = empty.size() <= 8
                               ? join(empty)
                               : text("{} ({} ranks)", list_ranks(empty, ", "), empty.size());
    }
    const bool has_more = shapes.size() > kMostShapes;
    if (has_more) shapes.pop_back();
    sketch.notes.push_back(text("Shards: {}{}", join(shapes), has_more ? ", …" : ""));
  }

  const Layout& layout_;
  const Shape& mesh_;
  const std::vector<int>& ranks_;
  size_t most_bands_;
};

}  // namespace

std::vector<double> Sketch::Side::lengths(double total, double least) const {
  double shown = 0;
  for (int i = 0; i < std::ssize(bands); ++i) {
    if (i != elided) shown += static_cast<double>(bands[i].size());
  }
  std::vector<double> all;
  all.reserve(bands.size());
  for (int i = 0; i < std::ssize(bands); ++i) {
    all.push_back(i == elided
                      ? least
                      : std::max(least, total * static_cast<double>(bands[i].size()) / shown));
  }
  return all;
}

Sketch make_sketch(const DTensor& x, size_t most_bands) {
  if (!x.defined()) fail("draw: the tensor is undefined");
  return Sketcher(x.layout(), x.mesh().ranks(), most_bands)
      .sketch(text("{}{} as {} on {}", x.dtype(), x.shape(), x.placements(), x.mesh()));
}

Sketch make_sketch(const Layout& layout, size_t most_bands) {
  constexpr int64_t kMostRanks = 1 << 22;
  if (layout.identity() == nullptr) fail("draw: the layout is empty; make it from a shape first");
  if (numel(layout.mesh_shape()) > kMostRanks) {
    fail("draw: the mesh {} has more than {} ranks", layout.mesh_shape(), kMostRanks);
  }
  std::vector<int> ranks(numel(layout.mesh_shape()));
  std::iota(ranks.begin(), ranks.end(), 0);
  return Sketcher(layout, ranks, most_bands)
      .sketch(
          text("{} as {} on a mesh {}", layout.shape(), layout.placements(), layout.mesh_shape()));
}

}  // namespace tessera::detail
