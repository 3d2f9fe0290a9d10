#pragma once

#include "tessera/nn/optimizer.h"

namespace tessera::nn {

struct RowWiseAdagradOptions {
  double lr = 0.01;
  double eps = 1e-10;
  double initial_accumulator_value = 0;
};

/// Adagrad with one accumulator for each row, which grows by the mean of the row's squared
/// gradients. A row without a gradient does not change. After look-ups with `sparse`, a step
/// reads and writes only the rows that they reached.
class RowWiseAdagrad : public Optimizer {
 public:
  explicit RowWiseAdagrad(const std::vector<DTensor>& parameters,
                          const RowWiseAdagradOptions& options = {});

  /// More parameters, with options of their own.
  void add_group(const std::vector<DTensor>& parameters, const RowWiseAdagradOptions& options);
  /// They may change between steps.
  RowWiseAdagradOptions& options(int group = 0) {
    return groups_[detail::check_index("RowWiseAdagrad", "group", group, std::ssize(groups_))];
  }

 private:
  void check_options() const override;
  DTensor update_parameter(const ParameterStep& step) override;
  bool update_sparse_rows(Slot& slot, double lr_factor) override;

  std::vector<RowWiseAdagradOptions> groups_;
};

}  // namespace tessera::nn
