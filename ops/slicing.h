#pragma once

// Parts of a dim, and joining them. Along a cut dim each element stays on its rank, and the
// result's layout says where that is.

#include <concepts>
#include <optional>
#include <vector>

#include "tessera/ops/arguments.h"

namespace tessera {
namespace detail {
std::vector<DTensor> split_evenly(const DTensor& x, int64_t size, int dim);
}

/// Python's x[start:end:step] along `dim`, with a step of 1 or more.
DTensor slice(const DTensor& x, int dim, std::optional<int64_t> start, std::optional<int64_t> end,
              int64_t step = 1);
/// `length` indices from `start`, which must all exist.
DTensor narrow(const DTensor& x, int dim, int64_t start, int64_t length);
/// One index, without the dim.
DTensor select(const DTensor& x, int dim, int64_t index);
std::vector<DTensor> split(const DTensor& x, const std::vector<int64_t>& sizes, int dim = 0);
/// Pieces of `size`, of which the last may be shorter. As a template, it leaves `{2}` a list.
template <std::integral Size>
std::vector<DTensor> split(const DTensor& x, Size size, int dim = 0) {
  return detail::split_evenly(x, static_cast<int64_t>(size), dim);
}
/// Up to `count` pieces of ceil(extent / count).
std::vector<DTensor> chunk(const DTensor& x, int64_t count, int dim = 0);
/// Each index of `dim`, without the dim.
std::vector<DTensor> unbind(const DTensor& x, int dim = 0);

DTensor cat(const std::vector<DTensor>& tensors, int dim = 0);
DTensor stack(const std::vector<DTensor>& tensors, int dim = 0);

DTensor flip(const DTensor& x, const DimList& dims);
/// Index i moves to i + shift, around the end.
DTensor roll(const DTensor& x, int64_t shift, int dim);
/// Adds so many indices with `value` at each end; a negative count takes some away.
DTensor pad(const DTensor& x, int dim, int64_t before, int64_t after, Scalar value = 0);

}  // namespace tessera
