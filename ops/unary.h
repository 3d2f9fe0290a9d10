#pragma once

// Functions of each element. Those that need floats give float32 for integers.

#include "tessera/ops/arguments.h"

namespace tessera {

DTensor neg(const DTensor& x);
DTensor abs(const DTensor& x);
DTensor sign(const DTensor& x);
DTensor floor(const DTensor& x);
DTensor square(const DTensor& x);
DTensor reciprocal(const DTensor& x);
DTensor sqrt(const DTensor& x);
DTensor rsqrt(const DTensor& x);
DTensor exp(const DTensor& x);
DTensor expm1(const DTensor& x);
DTensor log(const DTensor& x);
DTensor log1p(const DTensor& x);
DTensor sin(const DTensor& x);
DTensor cos(const DTensor& x);
DTensor tanh(const DTensor& x);
DTensor erf(const DTensor& x);
DTensor sigmoid(const DTensor& x);
DTensor relu(const DTensor& x);
DTensor silu(const DTensor& x);

struct GeluOptions {
  /// The approximation by tanh, which GPT-2 uses.
  bool approximate = false;
};
DTensor gelu(const DTensor& x, const GeluOptions& options = {});

/// Converts to another dtype; floats are truncated towards zero.
DTensor to(const DTensor& x, DType dtype);
/// A new tensor with the same values and history, each shard in storage of its own.
DTensor clone(const DTensor& x);
/// The same, copying only shards that are strided.
DTensor contiguous(const DTensor& x);
inline DTensor detach(const DTensor& x) { return x.detach(); }

inline DTensor operator-(const DTensor& x) { return neg(x); }

}  // namespace tessera
