#pragma once

#include "tessera/search/detail/model_outline.h"
#include "tessera/search/detail/strategy.h"

namespace tessera::detail {

/// What a step does with a parameter.
struct ParameterUse {
  const ModelOutline::Parameter& named;
  /// Of the value to compute with.
  DType dtype;
  /// Its share of its block's elements, and so of the latency of the block's collectives.
  double share_of_block;
  bool has_gradient;
  /// Its gradient is only the rows that were touched.
  bool has_row_gradient;
  bool is_saved;
  /// Its block runs first, so nothing hides the gathering or the reduction.
  bool comes_first;
  bool may_shard;
  int micro_batches;
};

/// For each of `layouts`: the ways in which its gradient may come, and in which it may be stored
/// along the mesh dims that hold its replicas. The prices are those of AdamW.
Strategies parameter_strategies(const ParameterUse& use, const std::vector<Layout>& layouts,
                                Prices& prices);

}  // namespace tessera::detail
