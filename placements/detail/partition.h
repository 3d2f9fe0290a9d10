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

Runs indices_of(const Shape& mesh_shape, const Factor& factor, const Coordinate& at);
Runs indices_of(const Shape& mesh_shape, std::span<const Factor> factors, const Coordinate& at);
MeshDimSet mesh_dims_of(std::span<const Factor> factors);
int64_t extent_of(std::span<const Factor> factors);

Partition tabulate(const Shape& mesh_shape, std::span<const Factor> factors);

/// The partitions of [extent / inner] and [inner] whose product this is, if there are any. A mesh
/// dim that could cut either cuts the outer one.
std::optional<std::pair<Partition, Partition>> factorize(const Partition& partition, int64_t inner);

/// The fewest factors, then chunks, sizes, zigzag and runs, then cuts in mesh order.
std::vector<Factor> normal_form(const Partition& partition);
std::vector<Factor> normal_form(const Shape& mesh_shape, std::vector<Factor> factors);

}  // namespace tessera::detail
