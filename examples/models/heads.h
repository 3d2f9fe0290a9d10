#pragma once

#include "tessera/ops/shapes.h"

namespace tessera::examples {

/// [batch, length, heads * depth] to [batch, heads, length, depth].
inline DTensor split_heads(const DTensor& x, int64_t depth) {
  return transpose(unflatten(x, 2, {-1, depth}), 1, 2);
}

inline DTensor merge_heads(const DTensor& x) { return flatten(transpose(x, 1, 2), 2); }

}  // namespace tessera::examples
