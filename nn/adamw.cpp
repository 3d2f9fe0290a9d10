#include "tessera/nn/adamw.h"

#include <cmath>

#include "tessera/base/detail/format.h"
#include "tessera/tensor/detail/fused_kernels.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::nn {
namespace {

void check(const AdamWOptions& options) {
  const auto within = [](double value, double limit) { return value >= 0 && value < limit; };
  if (!within(options.lr, INFINITY) || !within(options.eps, INFINITY) ||
      !within(options.weight_decay, INFINITY) || !within(options.beta1, 1) ||
      !within(options.beta2, 1)) {
    detail::fail(
        "AdamW: lr {}, eps {} and weight_decay {} must be finite and 0 or more, and the betas {} "
        "and {} from 0 to below 1",
        options.lr, options.eps, options.weight_decay, options.beta1, options.beta2);
  }
}

}  // namespace

AdamW::AdamW(const std::vector<DTensor>& parameters, const AdamWOptions& options)
    : Optimizer("AdamW") {
  Optimizer::update_has_effect_ = true;
  add_group(parameters, options);
}

void AdamW::add_group(const std::vector<DTensor>& parameters, const AdamWOptions& options) {
  check(options);
  add_slots(parameters, 2);
  groups_.push_back(options);
}

void AdamW::check_options() const { std::ranges::for_each(groups_, check); }

void AdamW::update(int group, const std::vector<Update>& updates, double lr_factor) const {
  const AdamWOptions& own = groups_[group];
  detail::kernels(updates[0].parameter)
      ->fused()
      .adamw({own.lr * lr_factor, own.beta1, own.beta2, own.eps, own.weight_decay}, updates);
}

}  // namespace tessera::nn
