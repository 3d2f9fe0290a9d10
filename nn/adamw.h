#pragma once

#include "tessera/nn/optimizer.h"

namespace tessera::nn {

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
};

/// PyTorch's AdamW.
class AdamW : public Optimizer {
 public:
  explicit AdamW(const std::vector<DTensor>& parameters, const AdamWOptions& options = {});

  /// More parameters, with options of their own.
  void add_group(const std::vector<DTensor>& parameters, const AdamWOptions& options);
  /// They may change between steps.
  AdamWOptions& options(int group = 0) {
    return groups_[detail::check_index("AdamW", "group", group, std::ssize(groups_))];
  }

 private:
  void check_options() const override;
  void update(int group, const std::vector<Update>& updates, double lr_factor) const override;

  std::vector<AdamWOptions> groups_;
};

}  // namespace tessera::nn
