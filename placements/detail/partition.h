#pragma once

// The normal form of a dim's layout is found from the index sets themselves, never from the
// description that led to them. So all ranks, and all ways of writing it, arrive at the same one.

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tessera/placements/dim_layout.h"

namespace tessera::detail {

/// A dim's layout written out: the indices at each coordinate of `dims`, in row-major order.
struct Partition {
  Shape mesh_shape;
  int64_t extent;
  MeshDimSet dims;
  std::vector<Runs> pieces;
};

Runs indices_of(const Shape& mesh_shape, const DimFactor& factor, const Coordinate& at);
Runs indices_of(const Shape& mesh_shape, std::span<const DimFactor> factors, const Coordinate& at);
MeshDimSet mesh_dims_of(std::span<const DimFactor> factors);
int64_t extent_of(std::span<const DimFactor> factors);

Partition tabulate(const Shape& mesh_shape, std::span<const DimFactor> factors);

/// The partitions of [extent / inner] and [inner] whose product this is, if there are any. A mesh
/// dim that could cut either cuts the outer one.
///
/// Given {0 1 4 5}, {2 3 6 7} and an inner 4, both ranks hold the rows {0 1}, and their columns are
/// {0 1} and {2 3}. Given {0 1 2}, {3 4 5 6 7}, the second piece is no product, so there are none.
std::optional<std::pair<Partition, Partition>> factorize(const Partition& partition, int64_t inner);

/// The fewest factors, then chunks, sizes, zigzag and runs, then cuts in mesh order.
/// It tries one factor first, and more only if that one would have to list runs.
///
/// For 8 indices on a mesh dim of 2 ranks:
///   {0 1 2 3}, {4 5 6 7} give the factor 8, cut in chunks;
///   {0 1 2}, {3 4 5 6 7} give the factor 8, cut by the sizes (3, 5);
///   {0 1 6 7}, {2 3 4 5} give the factor 8, cut in zigzag;
///   {0 1 4 5}, {2 3 6 7} give the factors (2, 4), with the 4 cut in chunks.
std::vector<DimFactor> normal_form(const Partition& partition);
/// The same from a description. Given the factors (2, 4) with the 2 cut over 2 ranks, the pieces
/// are {0 1 2 3} and {4 5 6 7}, so this returns the one factor 8, cut in chunks.
std::vector<DimFactor> normal_form(const Shape& mesh_shape, std::vector<DimFactor> factors);

}  // namespace tessera::detail
