#pragma once

#include <array>

#include "tessera/nn/optimizer.h"

namespace tessera::nn {

struct MuonOptions {
  /// The factor of the rate for a matrix of [rows, columns].
  enum class AdjustLr : uint8_t {
    /// sqrt(max(1, rows / columns))
    original,
    /// 0.2 * sqrt(max(rows, columns)), with which the rate and the decay of AdamW carry over.
    match_rms_adamw
  };

  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  /// Of the Newton-Schulz iteration.
  std::array<double, 3> ns_coefficients = {3.4445, -4.7750, 2.0315};
  double eps = 1e-7;
  int ns_steps = 5;
  AdjustLr adjust_lr_fn = AdjustLr::original;
};

/// PyTorch's Muon, for matrices. A step gathers each matrix's update in turn, in bfloat16.
class Muon : public Optimizer {
 public:
  explicit Muon(const std::vector<DTensor>& parameters, const MuonOptions& options = {});

  /// More parameters, with options of their own.
  void add_group(const std::vector<DTensor>& parameters, const MuonOptions& options);
  /// They may change between steps.
  MuonOptions& options(int group = 0) {
    return groups_[detail::check_index("Muon", "group", group, std::ssize(groups_))];
  }

 private:
  void check_options() const override;
  DTensor update_parameter(const ParameterStep& step) override;

  std::vector<MuonOptions> groups_;
};

}  // namespace tessera::nn
