#pragma once

// Splits of a sequence that give all parts the same attention work. For a plain causal mask,
// `Split::zigzag()` does so at any length.

#include <optional>
#include <vector>

#include "tessera/placements/split.h"

namespace tessera {

/// A zigzag within each document of a packed row.
Split zigzag_by_document(const std::vector<int64_t>& document_lengths, int64_t parts);

/// The keys that each query of a row sees, which is its work. A row without packing is one
/// document.
std::vector<int64_t> visible_keys(const std::vector<int64_t>& document_lengths, bool causal = true,
                                  std::optional<int64_t> window = {});

/// Deals out short blocks so that all parts get about the same `work`, of which there is an entry
/// for each index, and about the same number of indices.
Split balanced_by_work(const std::vector<int64_t>& work, int64_t parts);

}  // namespace tessera
