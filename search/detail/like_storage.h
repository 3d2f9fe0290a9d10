#pragma once

#include "tessera/search/detail/choices.h"

namespace tessera::detail {

/// Variants of `states` with the same layouts, in which parameters are stored alike, so that a
/// block needs fewer collectives. Each follows the largest parameter of its block as far as it can:
/// as that one is stored, or fully sharded wherever that is sharded at all.
std::vector<Assignment> with_like_storage(const StepGraph& graph, const Choices& choices,
                                          const Assignment& states);

}  // namespace tessera::detail
