#pragma once

// Other shapes for the same elements. Data stays where it is whenever a layout can say so.

#include <string_view>
#include <vector>

#include "tessera/ops/arguments.h"

namespace tessera {

/// One extent may be -1.
DTensor reshape(const DTensor& x, const Shape& shape);
/// Merges the dims `first` to `last`.
DTensor flatten(const DTensor& x, int first = 0, int last = -1);
/// Divides `dim` into `sizes`, of which one may be -1.
DTensor unflatten(const DTensor& x, int dim, const Shape& sizes);
/// Drops those of `dims` that have extent 1.
DTensor squeeze(const DTensor& x, const DimList& dims = {});
DTensor unsqueeze(const DTensor& x, int dim);

DTensor permute(const DTensor& x, const Dims& order);
DTensor transpose(const DTensor& x, int dim0, int dim1);
/// Puts each of the dims `source` at its place in `destination`. The others keep their order.
DTensor movedim(const DTensor& x, const DimList& source, const DimList& destination);

/// Broadcasts to `shape`, in which -1 keeps an extent.
DTensor expand(const DTensor& x, const Shape& shape);
/// Repeats each dim as a whole so many times. More numbers than dims add dims in front.
DTensor repeat(const DTensor& x, const Shape& repeats);
/// Repeats each index of `dim` so many times in a row.
DTensor repeat_interleave(const DTensor& x, int64_t repeats, int dim);

struct MeshgridOptions {
  /// With "xy", the first two dims of the grid are swapped.
  std::string_view indexing = "ij";
};
/// Spreads each of the one-dim `axes` over a grid that has a dim for each.
std::vector<DTensor> meshgrid(const std::vector<DTensor>& axes,
                              const MeshgridOptions& options = {});

}  // namespace tessera
