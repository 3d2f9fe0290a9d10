#pragma once

#include "tessera/dtensor/dtensor.h"

// Pending reductions that a wrong rule cannot survive by luck, as it does where one rank has the
// values and the others the identity.

namespace tessera::detail {

/// `x` without the last bits of its mantissas, which leaves room for exact sums.
Tensor with_spare_bits(const Tensor& x);

/// `whole`, of which each rank has a copy, in these placements. The terms of a Partial are unequal
/// and of mixed sign, and reduce to exactly `whole` if that has spare bits. Local.
DTensor with_unequal_terms(const Tensor& whole, const DeviceMesh& mesh,
                           const Placements& placements, uint64_t seed);

}  // namespace tessera::detail
