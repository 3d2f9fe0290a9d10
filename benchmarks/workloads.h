#pragma once

#include <functional>

#include "tessera/collectives/world.h"

namespace tessera::benchmarks {

/// After one call to warm up: the median over `rounds` of the seconds for each of `inner` calls.
double median_seconds(const World& world, const std::function<void()>& work, int inner = 1,
                      int rounds = 5);

// Each returns seconds. docs/benchmarks.md says what they do.
double dispatch(World& world);
double all_reduce_4k(World& world);
double all_reduce_16m(World& world);
double reduce_scatter_16m(World& world);
double all_gather_16m(World& world);
double all_to_all_16m(World& world);
double causal_attention(World& world);
double train_tp(World& world);
double train_fsdp(World& world);
double decode(World& world);
double plan_transposition(World& world);

}  // namespace tessera::benchmarks
