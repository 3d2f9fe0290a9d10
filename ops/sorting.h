#pragma once

// NaN counts as the greatest, and of equal elements the first comes first. Over a cut dim only
// `sort` and `argsort` gather it; the others exchange candidates.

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

}  // namespace tessera
