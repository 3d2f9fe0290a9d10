// Products in tiles of registers. b is copied one panel at a time into the first-level cache, which
// also transposes and widens it. Where the operands fit the caches, as in attention, a is read in
// place, since packing it would cost a large part of the time. In large products it is packed.

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "tessera/tensor/cpu/halves.h"

namespace tessera::detail::cpu {
namespace {

constexpr int kWidth = kLanes<float>;
/// A tile of c fills three quarters of the registers.
constexpr int kRows = 6;
constexpr int kVectors = kVectorBytes == 64 ? 4 : 2;
constexpr int kColumns = kVectors * kWidth;
constexpr int64_t kMostDepth = 24 * 1024 / (kColumns * sizeof(float));
/// Of a slab of a. It bounds a thread's packed copy, while each panel of b still serves many tiles.
constexpr int64_t kMostRows = int64_t{176} * kRows;

/// The distance of the columns in a packed strip of a. Where one vector covers a column, its
/// spare lanes are overwritten by the next.
constexpr int kStrip = kWidth >= kRows ? kRows : 2 * kWidth;

struct Tile {
  const float* a;
  int64_t a_row;
  int64_t a_step;
  const float* panel;
  int64_t depth;
  float* c;
  int64_t c_leading;
  int64_t columns;
  float alpha;
  bool accumulate;
};

/// Strides that are known when it is compiled gain 5%.
template <int kHigh, int kWide, bool kPacked = false>
[[gnu::flatten]] void multiply_tile(const Tile& tile) {
  Floats sums[kHigh][kWide] = {};
  const float* a = tile.a;
  const int64_t a_row = kPacked ? 1 : tile.a_row;
  const int64_t a_step = kPacked ? kStrip : tile.a_step;
  const float* const end = tile.panel + tile.depth * kColumns;
#pragma GCC unroll 4
  for (const float* b = tile.panel; b != end; b += kColumns, a += a_step) {
#pragma GCC unroll 8
    for (int i = 0; i < kHigh; ++i) {
      const Floats factor = broadcast(a[i * a_row]);
#pragma GCC unroll 8
      for (int v = 0; v < kWide; ++v) sums[i][v] += factor * load(b + v * kWidth);
    }
  }
  const Tile to = tile;
  const auto write = [&](bool accumulate, int64_t last) {
#pragma GCC unroll 8
    for (int i = 0; i < kHigh; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < kWide; ++v) {
        float* c = to.c + i * to.c_leading + v * kWidth;
        const int64_t count = v + 1 < kWide ? kWidth : last;
        store(accumulate ? to.alpha * sums[i][v] + load(c, count) : to.alpha * sums[i][v], c,
              count);
      }
    }
  };
  // The common cases are compiled without branches, which counts for a short depth.
  if (to.columns % kWidth != 0) return write(to.accumulate, to.columns % kWidth);
  to.accumulate ? write(true, kWidth) : write(false, kWidth);
}

template <size_t... I>
constexpr auto tile_functions(std::index_sequence<I...>) {
  return std::array{&multiply_tile<I / kVectors + 1, I % kVectors + 1>...};
}
constexpr auto kTileFunctions = tile_functions(std::make_index_sequence<kRows * kVectors>());

void run_tile(const Tile& tile, int64_t rows) {
  kTileFunctions[(rows - 1) * kVectors + ceil_div(tile.columns, kWidth) - 1](tile);
}

/// The lane of two rows that goes to `lane` of the first or `second` in a step of a transposition.
/// Steps swap the blocks off the diagonal, but the first interleaves, which processors do faster.
constexpr int source_of(int block, int lane, bool second) {
  const int row = (lane & block) != 0 ? kWidth : 0;
  if (block == 1) return row + (lane & ~3) + (lane & 2) / 2 + (second ? 2 : 0);
  return row + (lane & ~block) + (second ? block : 0);
}

/// Afterwards, the middle two of every four rows are swapped.
template <int kBlock = 1, int... L>
[[gnu::always_inline]] inline void transpose(Floats (&rows)[kWidth],
                                             std::integer_sequence<int, L...> lanes) {
#pragma GCC unroll 16
  for (int i = 0; i < kWidth; ++i) {
    if ((i & kBlock) != 0) continue;
    const Floats upper = rows[i];
    const Floats lower = rows[i + kBlock];
    rows[i] = __builtin_shufflevector(upper, lower, source_of(kBlock, L, false)...);
    rows[i + kBlock] = __builtin_shufflevector(upper, lower, source_of(kBlock, L, true)...);
  }
  if constexpr (2 * kBlock < kWidth) transpose<2 * kBlock>(rows, lanes);
}

/// Copies `depth` rows of b, padded with zeros to whole vectors, into rows that are `kApart` apart.
/// It may write a few rows more.
template <int kApart = kColumns, class B>
[[gnu::flatten]] void pack(const Matrix<B> b, int64_t depth, int64_t columns, float* panel) {
  if (!b.transposed) {
    for (int64_t l = 0; l < depth; ++l) {
      in_vectors<float>(columns, [&](int64_t j, int64_t count) {
        store(load(b.data + l * b.leading + j, count), panel + l * kApart + j);
      });
    }
    return;
  }
  in_vectors<float>(columns, [&](int64_t j, int64_t present) {
    in_vectors<float>(depth, [&](int64_t l, int64_t count) {
      Floats rows[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        rows[i] = i < present ? load(b.data + (j + i) * b.leading + l, count) : Floats{};
      }
      transpose(rows, std::make_integer_sequence<int, kWidth>());
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i)
        store(rows[i ^ ((i + 1) & 2) * 3 / 2], panel + (l + i) * kApart + j);
    });
  });
}

/// The size of the fewest equal parts of at most `most`, in whole units: no short part is left.
int64_t equal_part(int64_t total, int64_t most, int64_t unit) {
  return round_up(ceil_div(total, ceil_div(total, most)), unit);
}

/// Copies `a` into strips of `kRows` rows, `apart` elements apart, each column by column.
[[gnu::flatten]] void pack_strips(Matrix<float> a, int64_t rows, int64_t depth, int64_t apart,
                                  float* strips) {
  // Along the rows in memory. A few at a time, since their stride may crowd one set of the cache.
  const int64_t step = a.transposed ? 8 : depth;
  for (int64_t l = 0; l < depth; l += step) {
    for (int64_t i = 0; i < rows; i += kRows) {
      // What follows a strip's rows is never used, and whole vectors are quicker to read.
      const int64_t count =
          std::min<int64_t>(rows - i, a.transposed ? std::max(kWidth, kStrip) : kRows);
      pack<kStrip>(a.from(i, l).transpose(), std::min(step, depth - l), count,
                   strips + i / kRows * apart + l * kStrip);
    }
  }
}

/// Fetches the memory that the next panel is packed from, a little before each tile.
class Prefetcher {
 public:
  Prefetcher(const Matrix<float>& b, int64_t depth, int64_t tiles)
      : row_(b.data),
        leading_(b.leading),
        width_(b.transposed ? depth : kColumns),
        left_((b.transposed ? kColumns : depth) * ceil_div(width_, kLine)),
        each_(ceil_div(left_, tiles)) {}

  void step() {
    for (int64_t i = 0; i < each_ && left_ > 0; ++i, --left_) {
      if (column_ >= width_) {
        column_ = 0;
        row_ += leading_;
      }
      __builtin_prefetch(row_ + std::exchange(column_, column_ + kLine), 0, 2);
    }
  }

 private:
  static constexpr int64_t kLine = kLineBytes / sizeof(float);

  const float* row_;
  int64_t leading_;
  int64_t width_;
  int64_t left_;
  int64_t each_;
  int64_t column_ = 0;
};

/// For a depth that fits a panel.
void multiply_slab(const Product<float>& p, float* strips) {
  alignas(64) float panel[kMostDepth * kColumns];
  const int64_t apart = (p.k + kWidth) * kStrip;
  const int64_t count = ceil_div(p.m, kRows);
  pack_strips(p.a, p.m, p.k, apart, strips);
  Tile tile{.a_row = 1,
            .a_step = kStrip,
            .panel = panel,
            .depth = p.k,
            .c_leading = p.c_leading,
            .alpha = p.alpha,
            .accumulate = p.accumulate};
  for (int64_t j = 0; j < p.n; j += kColumns) {
    tile.columns = std::min<int64_t>(kColumns, p.n - j);
    pack(p.b.from(0, j), p.k, tile.columns, panel);
    Prefetcher next(p.b.from(0, j + 2 * kColumns <= p.n ? j + kColumns : 0), p.k, count);
    for (int64_t strip = 0; strip < count; ++strip) {
      const int64_t rows = std::min<int64_t>(kRows, p.m - strip * kRows);
      tile.a = strips + strip * apart;
      tile.c = p.c + strip * kRows * p.c_leading + j;
      next.step();
      for (int64_t i = 0; i < rows; ++i)
        __builtin_prefetch(tile.c + i * p.c_leading + tile.columns - 1, 1);
      if (rows == kRows && tile.columns == kColumns) {
        multiply_tile<kRows, kVectors, true>(tile);
      } else {
        run_tile(tile, rows);
      }
    }
  }
}

}  // namespace

void multiply_packed(const Product<float>& product) {
  const int64_t rows = equal_part(product.m, kMostRows, kRows);
  const int64_t depth = equal_part(product.k, kMostDepth, kWidth);
  thread_local std::vector<float> strips;
  strips.resize(std::max<size_t>(strips.size(), rows / kRows * (depth + kWidth) * kStrip));
  for (int64_t i = 0; i < product.m; i += rows) {
    for (int64_t l = 0; l < product.k; l += depth) {
      Product<float> slab =
          product.rows(i, std::min(i + rows, product.m)).terms(l, std::min(l + depth, product.k));
      slab.accumulate = product.accumulate || l > 0;
      multiply_slab(slab, strips.data());
    }
  }
}

template <class B>
void multiply_in_tiles(const Product<float, B>& p) {
  alignas(64) float panel[kMostDepth * kColumns];
  Tile tile{.a_row = p.a.transposed ? 1 : p.a.leading,
            .a_step = p.a.transposed ? p.a.leading : 1,
            .panel = panel,
            .c_leading = p.c_leading,
            .alpha = p.alpha};
  const int64_t depth = equal_part(p.k, kMostDepth, kWidth);
  for (int64_t l = 0; l < p.k; l += depth) {
    tile.depth = std::min(depth, p.k - l);
    tile.accumulate = p.accumulate || l > 0;
    for (int64_t j = 0; j < p.n; j += kColumns) {
      tile.columns = std::min<int64_t>(kColumns, p.n - j);
      pack(p.b.from(l, j), tile.depth, tile.columns, panel);
      for (int64_t i = 0; i < p.m;) {
        // Four rows keep the multipliers as busy as six, but two do not.
        const int64_t left = p.m - i;
        const int64_t rows = left > kRows + 2 ? kRows : left > kRows ? 4 : left;
        tile.a = p.a.from(i, l).data;
        tile.c = p.c + i * p.c_leading + j;
        run_tile(tile, rows);
        i += rows;
      }
    }
  }
}

template void multiply_in_tiles(const Product<float>&);
template void multiply_in_tiles(const Product<float, BFloat16>&);
template void multiply_in_tiles(const Product<float, Float16>&);

}  // namespace tessera::detail::cpu
