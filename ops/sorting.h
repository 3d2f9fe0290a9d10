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
  int dim = -1;
  bool largest = true;
};
ValuesAndIndices topk(const DTensor& x, int64_t k, const TopkOptions& options = {});

struct SortOptions {
  int dim = -1;
  bool descending = false;
};
ValuesAndIndices sort(const DTensor& x, const SortOptions& options = {});
DTensor argsort(const DTensor& x, const SortOptions& options = {});

}  // namespace tessera
