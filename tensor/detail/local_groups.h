#pragma once

// Products on one device in which each group of rows has a matrix of its own.

#include <span>
#include <vector>

#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::local {

/// Consecutive rows, and the position of their matrix.
struct RowGroup {
  Run rows;
  int64_t matrix;
};

/// The groups that have so many rows each, one after another, without the empty ones.
std::vector<RowGroup> groups_of(const std::vector<int64_t>& sizes);

/// Each group of `x`, [rows, k], times its one of `matrices`, [count, k, n]. Other rows are zeros.
Tensor grouped_matmul(const Tensor& x, const Tensor& matrices, std::span<const RowGroup> groups);
/// Adds that to `total`.
void add_grouped_matmul(Tensor& total, const Tensor& x, const Tensor& matrices,
                        std::span<const RowGroup> groups);

/// The gradient of the matrices: for each group, its rows of `a`, transposed, times its rows of
/// `b`. That is written or added to `out`, whose matrices are each contiguous. No two groups have
/// the same matrix, and one that no group has gets zeros.
void grouped_outer(const Tensor& a, const Tensor& b, std::span<const RowGroup> groups, bool adds,
                   const Tensor& out);

/// Sizes that add up to `total` and differ by at most one, for a dry run, which has no others.
std::vector<int64_t> assume_even_load(int64_t total, int64_t count);

/// Whether the rank has assumed that. It lies in the `RankContext`.
struct AssumedLoad {
  bool is_even = false;
};

}  // namespace tessera::detail::local
