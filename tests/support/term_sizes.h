#pragma once

// How far rounding may take a sum, judged by the terms that the ranks really hold.

#include "tessera/dtensor/dtensor.h"

namespace tessera::testing {

/// The largest finite magnitude that any rank of the world holds of `x`.
double largest_term(const DTensor& x);

/// Whether the terms of `x` add up without rounding, in whatever order. All ranks must call it.
bool adds_up_exactly(const DTensor& x);

}  // namespace tessera::testing
