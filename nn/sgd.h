#pragma once

#include "tessera/nn/optimizer.h"

namespace tessera::nn {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  /// This much of the parameter is added to its gradient.
  double weight_decay = 0;
  bool nesterov = false;
};

/// PyTorch's SGD. A group without momentum keeps no state.
class SGD : public Optimizer {
 public:
  explicit SGD(const std::vector<DTensor>& parameters, const SGDOptions& options = {});

  /// More parameters, with options of their own.
  void add_group(const std::vector<DTensor>& parameters, const SGDOptions& options);
  /// They may change between steps, except from no momentum to some.
  SGDOptions& options(int group = 0) {
    return groups_[detail::check_index("SGD", "group", group, std::ssize(groups_))];
  }

 private:
  void check_options() const override;
  void update(int group, const std::vector<Update>& updates, double lr_factor) const override;

  std::vector<SGDOptions> groups_;
};

}  // namespace tessera::nn
