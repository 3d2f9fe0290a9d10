#pragma once

// `swiglu_experts` in ordinary ops, whose shapes depend on no values.

#include "tessera/dtensor/dtensor.h"

namespace tessera::detail {

struct ExpertOperands {
  DTensor x;
  DTensor chosen;
  DTensor weights;
  DTensor gate_up;
  DTensor down;
};

/// Sorts all ranks' picks together. It moves far more than the kernel, and serves where the
/// gradient is to be differentiated.
DTensor experts_by_sorting(const ExpertOperands& in);

/// An expert takes at most `capacity` tokens of each sequence, the earliest ones, and later picks
/// of it add nothing. Sequences run along the last dim but one. `is_chosen` is [..., experts], and
/// 1 at a token's choices, which all differ.
DTensor experts_with_capacity(const ExpertOperands& in, const DTensor& is_chosen, int64_t capacity);

}  // namespace tessera::detail
