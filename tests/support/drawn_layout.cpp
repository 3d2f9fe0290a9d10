#include "tests/support/drawn_layout.h"

#include <algorithm>
#include <numeric>

namespace tessera::testing {
namespace {

/// A split, and the part to which it gives each index of each piece that earlier cuts have left.
struct DrawnSplit {
  Split split;
  std::vector<std::vector<int64_t>> owners;
};

/// Appends the owners of `count` indices that are dealt out in chunks of whole units.
void deal_chunks(std::vector<int64_t>& owners, int64_t count, int64_t unit, int64_t parts) {
  const int64_t units_each = (count / unit + parts - 1) / parts;
  for (int64_t i = 0; i < count; ++i) owners.push_back(i / unit / units_each);
}

int64_t count_within(const Indices& whole, int64_t begin, int64_t end) {
  return std::count_if(whole.begin(), whole.end(),
                       [&](int64_t i) { return i >= begin && i < end; });
}

/// A unit of which each of `wholes` has a whole number in [begin, end).
int64_t draw_unit(Dice& dice, const std::vector<Indices>& wholes, int64_t begin, int64_t end) {
  int64_t common = 0;
  for (const Indices& whole : wholes) common = std::gcd(common, count_within(whole, begin, end));
  return dice.divisor(common == 0 ? 4 : common);
}

DrawnSplit draw_split(Dice& dice, const std::vector<Indices>& wholes, int64_t extent,
                      int64_t parts) {
  DrawnSplit drawn{Split::chunks(), std::vector<std::vector<int64_t>>(wholes.size())};
  const auto for_each_whole = [&](const auto& deal) {
    for (size_t i = 0; i < wholes.size(); ++i) deal(wholes[i], drawn.owners[i]);
  };
  const auto deal_segment = [&](int64_t begin, int64_t end, int64_t unit) {
    for_each_whole([&](const Indices& whole, auto& owners) {
      deal_chunks(owners, count_within(whole, begin, end), unit, parts);
    });
  };
  const int kind = dice.below(8);
  if (kind == 0) {
    std::vector<int64_t> sizes;
    for_each_whole([&](const Indices& whole, auto& owners) {
      int64_t part = 0;
      for (const int64_t size : dice.divide(std::ssize(whole), parts)) {
        sizes.push_back(size);
        owners.insert(owners.end(), size, part++);
      }
    });
    drawn.split = Split::sizes(sizes);
  } else if (kind == 1) {
    for_each_whole([&](const Indices& whole, auto& owners) {
      for (int64_t block = 0; block < 2 * parts; ++block) {
        owners.resize(whole.size() * (block + 1) / (2 * parts),
                      std::min(block, 2 * parts - 1 - block));
      }
    });
    drawn.split = Split::zigzag();
  } else if (kind == 2) {
    std::vector<Runs> runs;
    for_each_whole([&](const Indices& whole, auto& owners) {
      runs.resize(runs.size() + parts);
      for (const int64_t index : whole) {
        owners.push_back(dice.below(parts));
        runs[runs.size() - parts + owners.back()].append({index, index + 1});
      }
    });
    drawn.split = Split::runs(runs);
  } else if (kind == 3) {
    const int64_t unit = draw_unit(dice, wholes, 0, extent);
    deal_segment(0, extent, unit);
    drawn.split = Split::units(unit);
  } else if (kind == 4) {
    const std::vector<int64_t> sizes = dice.divide(extent, 1 + dice.below(3));
    std::vector<int64_t> units;
    int64_t begin = 0;
    for (const int64_t size : sizes) {
      units.push_back(draw_unit(dice, wholes, begin, begin + size));
      deal_segment(begin, begin + size, units.back());
      begin += size;
    }
    drawn.split = Split::segments(sizes, units);
  } else {
    deal_segment(0, extent, 1);
  }
  return drawn;
}

}  // namespace

DrawnLayout::DrawnLayout(Dice& dice, const Shape& shape, const Shape& mesh_shape,
                         const std::vector<ReduceOp>& pending)
    : shape_(shape), mesh_shape_(mesh_shape), placements_(mesh_shape.size()) {
  if (!pending.empty()) op_ = dice.pick(pending);
  std::vector<std::vector<int>> cutting(shape.size());
  for (int mesh_dim = 0; mesh_dim < mesh_shape.size(); ++mesh_dim) {
    if (!pending.empty() && dice.one_in(2)) {
      placements_[mesh_dim] = Partial(op_);
      pending_dims_.push_back(mesh_dim);
    } else if (!shape.empty() && !dice.one_in(4)) {
      std::vector<int>& order = cutting[dice.below(shape.size())];
      order.insert(order.begin() + dice.below(std::ssize(order) + 1), mesh_dim);
    }
  }
  for (int dim = 0; dim < shape.size(); ++dim) cut_dim(dice, dim, cutting[dim]);
}

void DrawnLayout::cut_dim(Dice& dice, int dim, const std::vector<int>& mesh_dims) {
  std::vector<Factor>& factors = factors_.emplace_back(1, Factor{shape_[dim], {}, {}});
  while (factors.back().size > 1 && dice.one_in(2)) {
    const int64_t inner = dice.divisor(factors.back().size);
    if (inner == 1 || inner == factors.back().size) continue;
    factors.back().size /= inner;
    factors.push_back({inner, {}, {}});
  }
  for (const int mesh_dim : mesh_dims) {
    factors[dice.below(std::ssize(factors))].cuts.push_back(mesh_dim);
  }

  int64_t outer = 1;
  for (Factor& factor : factors) {
    const int64_t inner = factors.size() == 1 ? 1 : shape_[dim] / outer / factor.size;
    factor.pieces = {Indices(factor.size)};
    std::iota(factor.pieces[0].begin(), factor.pieces[0].end(), 0);
    const bool in_mesh_order = std::is_sorted(factor.cuts.begin(), factor.cuts.end());
    for (const int mesh_dim : factor.cuts) {
      const int64_t parts = mesh_shape_[mesh_dim];
      const DrawnSplit drawn = draw_split(dice, factor.pieces, factor.size, parts);
      std::vector<Indices> finer(factor.pieces.size() * parts);
      for (size_t whole = 0; whole < factor.pieces.size(); ++whole) {
        for (size_t i = 0; i < factor.pieces[whole].size(); ++i) {
          finer[whole * parts + drawn.owners[whole][i]].push_back(factor.pieces[whole][i]);
        }
      }
      factor.pieces = finer;
      placements_[mesh_dim] = Shard(dice.one_in(4) ? dim - shape_.size() : dim, drawn.split)
                                  .with_order(in_mesh_order ? 0 : factor.cuts.find(mesh_dim))
                                  .of_factor(outer, inner);
    }
    outer *= factor.size;
  }
}

Indices DrawnLayout::held(int dim, const Coordinate& at) const {
  Indices indices = {0};
  for (const Factor& factor : factors_[dim]) {
    int64_t piece = 0;
    for (const int mesh_dim : factor.cuts) piece = piece * mesh_shape_[mesh_dim] + at[mesh_dim];
    indices = product(indices, factor.pieces[piece], factor.size);
  }
  return indices;
}

Shape DrawnLayout::local_shape(const Coordinate& at) const {
  Shape shape;
  for (int dim = 0; dim < shape_.size(); ++dim) shape.push_back(std::ssize(held(dim, at)));
  return shape;
}

Indices DrawnLayout::elements(const Coordinate& at) const {
  Indices indices = {0};
  for (int dim = 0; dim < shape_.size(); ++dim) {
    indices = product(indices, held(dim, at), shape_[dim]);
  }
  return indices;
}

Shape draw_shape(Dice& dice, int most_dims) {
  Shape shape;
  const int ndim = dice.one_in(16) ? 0 : 1 + dice.below(most_dims);
  while (shape.size() < ndim) {
    const bool large = numel(shape) < 10 && dice.one_in(2);
    shape.push_back(large ? dice.pick<int64_t>({8, 12, 13, 18, 24, 36}) : 1 + dice.below(7));
    if (dice.one_in(30)) shape.back() = 0;
  }
  return shape;
}

Shape draw_mesh_shape(Dice& dice, int64_t ranks) {
  Shape shape;
  for (int more = dice.below(3); more > 0; --more) {
    // The second draw makes dims of size 1 rarer.
    const int64_t size = dice.divisor(ranks);
    shape.push_back(size == 1 || size == ranks ? dice.divisor(ranks) : size);
    ranks /= shape.back();
  }
  shape.push_back(ranks);
  return shape;
}

Indices product(const Indices& rows, const Indices& columns, int64_t width) {
  Indices all;
  for (const int64_t row : rows) {
    for (const int64_t column : columns) all.push_back(row * width + column);
  }
  return all;
}

Runs to_runs(const Indices& ascending) {
  Runs runs;
  for (const int64_t index : ascending) runs.append({index, index + 1});
  return runs;
}

}  // namespace tessera::testing
