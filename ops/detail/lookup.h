#pragma once

// Whole slices of `dim` by index. The dims of `index` take the place of that dim in the slices.

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

DTensor take_slices(std::string_view op, const DTensor& x, int dim, const DTensor& index);
/// Zeros like `x`, to which each of `slices` is added at its index.
DTensor add_slices(std::string_view op, const DTensor& x, int dim, const DTensor& index,
                   const DTensor& slices);
/// Overwrites them in place. Where an index stands twice, the later slice wins.
void write_slices(std::string_view op, DTensor& x, int dim, const DTensor& index,
                  const DTensor& slices);

/// Refuses a `weight` that is no table, and gives `padding_idx` as a row from 0 up.
std::optional<int64_t> check_table(std::string_view op, const DTensor& weight,
                                   std::optional<int64_t> padding_idx);
DTensor sparse_embedding(const DTensor& indices, const DTensor& weight,
                         std::optional<int64_t> padding);

}  // namespace tessera::detail
