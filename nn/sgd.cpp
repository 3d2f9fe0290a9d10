#include "tessera/nn/sgd.h"

#include <cmath>

#include "tessera/base/detail/format.h"
#include "tessera/tensor/detail/fused_kernels.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::nn {
namespace {

void check(const SGDOptions& options) {
  for (const double value : {options.lr, options.momentum, options.weight_decay}) {
    if (std::isfinite(value) && value >= 0) continue;
    detail::fail("SGD: lr {}, momentum {} and weight_decay {} must be finite and 0 or more",
                 options.lr, options.momentum, options.weight_decay);
  }
}

}  // namespace

SGD::SGD(const std::vector<DTensor>& parameters, const SGDOptions& options) : Optimizer("SGD") {
  Optimizer::update_has_effect_ = true;
  add_group(parameters, options);
}

void SGD::add_group(const std::vector<DTensor>& parameters, const SGDOptions& options) {
  check(options);
  add_slots(parameters, options.momentum > 0 ? 1 : 0);
  groups_.push_back(options);
}

void SGD::check_options() const {
  std::ranges::for_each(groups_, check);
  for (const Slot& slot : slots()) {
    if (groups_[slot.group].momentum == 0 || !slot.moments.empty()) continue;
    detail::fail(
        "SGD: group {} was made without momentum, and cannot have {} now; make a new optimizer",
        slot.group, groups_[slot.group].momentum);
  }
}

void SGD::update(int group, const std::vector<Update>& updates, double lr_factor) const {
  const SGDOptions& own = groups_[group];
  detail::kernels(updates[0].parameter)
      ->fused()
      .sgd({own.lr * lr_factor, own.momentum, own.weight_decay, own.nesterov}, updates);
}

}  // namespace tessera::nn
