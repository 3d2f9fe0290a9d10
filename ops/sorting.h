#pragma once

// NaN counts as the greatest, and of equal elements the first comes first. None gathers a cut
// dim: `sort` and `argsort` are sample sorts, and the others exchange candidates.

#include <optional>

#include "tessera/ops/arguments.h"

namespace tessera {

/// Without a dim, the index into the flattened tensor. Both pick the first NaN if there is one.
DTensor argmax(const DTensor& x, std::optional<int> dim = {}, const ReduceOptions& options = {});
DTensor argmin(const DTensor& x, std::optional<int> dim = {}, const ReduceOptions& options = {});
ValuesAndIndices max(const DTensor& x, int dim, const ReduceOptions& options = {});
ValuesAndIndices min(const DTensor& x, int dim, const ReduceOptions& options = {});

struct TopkOptions {
  bool largest = true;
};
ValuesAndIndices topk(const DTensor& x, int64_t k, int dim = -1, const TopkOptions& options = {});

struct SortOptions {
  bool descending = false;
};
ValuesAndIndices sort(const DTensor& x, int dim = -1, const SortOptions& options = {});
DTensor argsort(const DTensor& x, int dim = -1, const SortOptions& options = {});

struct SearchOptions {
  /// A value goes after the elements that equal it, and not before them.
  bool right = false;
};
/// Where each of `values` would go in `sorted`. That is one ascending row, or one for each row of
/// `values`.
DTensor searchsorted(const DTensor& sorted, const DTensor& values,
                     const SearchOptions& options = {});

}  // namespace tessera
