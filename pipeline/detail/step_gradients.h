#pragma once

#include <map>
#include <optional>

#include "tessera/nn/module.h"
#include "tessera/pipeline/detail/crossing.h"

namespace tessera::detail {

/// Ends a step's gradients as one backward over the whole batch would have left them.
class StepGradients {
 public:
  /// `whole` and `dim` are the pipeline's, if the model has stages.
  StepGradients(const nn::Module& model, std::optional<DeviceMesh> whole, int dim);

  /// Comes before any backward of the micro-batch.
  void add_shared_leaves(const Outline& outline);
  void finish();

 private:
  void sum_over_stages(const DTensor& leaf) const;
  void pass_on_which_have_gradients() const;

  std::vector<DTensor> parameters_;
  std::optional<DeviceMesh> whole_;
  int dim_;
  /// Leaves that the function itself makes come after this, and nobody can ask for their gradients.
  uint64_t first_sequence_;
  /// In the order of their making, which is the same on all ranks.
  std::map<uint64_t, DTensor> shared_;
};

}  // namespace tessera::detail
