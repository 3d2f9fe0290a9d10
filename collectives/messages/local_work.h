#pragma once

// What a collective computes between its messages. Any thread may drive it, so none of it allocates
// tensors.

#include <span>

#include "tessera/collectives/detail/collective.h"

namespace tessera::detail {

/// How some dense terms become one.
struct Combination {
  ReduceOp op;
  DType dtype;
  /// The group's size if this completes the reduction, and else 0: a mean then stays a sum.
  int members;
};

/// Reduces `count` elements of `terms`, in their order, into those of the dense `target` from
/// `first` on. It rounds once, to the dtype of `target`, and moves the pointers of `terms`.
void combine_terms(const Combination& how, std::span<const std::byte*> terms, const Region& target,
                   int64_t first, int64_t count);

void run_copy(const Copy& copy);

}  // namespace tessera::detail
