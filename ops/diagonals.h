#pragma once

// An `offset` above 0 means a diagonal above the main one, and one below 0 a diagonal below it.

#include "tessera/ops/arguments.h"

namespace tessera {

/// The elements [i, i + offset] of the two dims, as a new last dim. They stay on their ranks.
DTensor diagonal(const DTensor& x, int64_t offset = 0, int dim1 = 0, int dim2 = 1);
/// Square matrices of zeros in two last dims, with the last dim of `x` on a diagonal.
DTensor diag_embed(const DTensor& x, int64_t offset = 0);
/// The first for a matrix, and the second for a vector.
DTensor diag(const DTensor& x, int64_t offset = 0);

}  // namespace tessera
