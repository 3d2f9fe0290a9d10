#pragma once

// A draw depends on the seed, on the number of draws before it and on each element's global index.
// So it has the same bits on every mesh and layout, and each rank makes only its own part.

#include "tessera/base/rank_context.h"
#include "tessera/ops/arguments.h"

namespace tessera {

/// Starts the calling rank's generator afresh. All ranks must give the same seed.
void manual_seed(uint64_t seed);
GeneratorState generator_state();
void set_generator_state(GeneratorState state);

/// Uniform in [0, 1).
DTensor rand(const Shape& shape, const DeviceMesh& mesh, const Placements& placements = {},
             const TensorOptions& options = {});
/// Standard normal.
DTensor randn(const Shape& shape, const DeviceMesh& mesh, const Placements& placements = {},
              const TensorOptions& options = {});
/// Integers in [low, high).
DTensor randint(int64_t low, int64_t high, const Shape& shape, const DeviceMesh& mesh,
                const Placements& placements = {}, const TensorOptions& options = {});
/// The integers from 0 to count - 1 in a random order.
DTensor randperm(int64_t count, const DeviceMesh& mesh, const Placements& placements = {},
                 const TensorOptions& options = {});
DTensor rand_like(const DTensor& x, const TensorOptions& options = {});
DTensor randn_like(const DTensor& x, const TensorOptions& options = {});
DTensor randint_like(const DTensor& x, int64_t low, int64_t high,
                     const TensorOptions& options = {});

/// 1 with each element's probability and else 0, in the same dtype.
DTensor bernoulli(const DTensor& probabilities);
/// Zeroes each element with probability `p`, and divides the others by 1 - p.
DTensor dropout(const DTensor& x, double p);

struct MultinomialOptions {
  bool replacement = false;
};
/// `count` indices into the last dim, drawn in proportion to the weights.
DTensor multinomial(const DTensor& weights, int64_t count, const MultinomialOptions& options = {});

}  // namespace tessera
