#pragma once

#include <memory>
#include <vector>

#include "tessera/nn/detail/parameter_state.h"

namespace tessera::detail {

/// While it lives, a parameter is converted only at its first use, and the micro-batches of a step
/// share that copy. So is a fully sharded one gathered, unless the scope `regathers`.
class KeptWeights {
 public:
  explicit KeptWeights(bool regathers);
  KeptWeights(const KeptWeights&) = delete;
  KeptWeights& operator=(const KeptWeights&) = delete;
  ~KeptWeights();

  /// Whether the value to compute with outlasts one use: in such a scope, or under
  /// `shard_optimizer` until the stored tensor changes.
  static bool keeps(const ParameterState& parameter);
  static bool is_current(const ParameterState& parameter);
  /// Makes that value ahead of its use, if it is kept.
  static void prepare(const std::shared_ptr<ParameterState>& parameter);
  /// That value, with a history of its own.
  static DTensor use(const std::shared_ptr<ParameterState>& parameter);

 private:
  bool regathers_;
  KeptWeights* outer_;
  std::vector<std::shared_ptr<ParameterState>> parameters_;
};

/// Makes `x`, which has the values of the stored tensor, its view for autograd and captures.
void adopt_as_used(const ParameterState& parameter, const DTensor& x);

}  // namespace tessera::detail
