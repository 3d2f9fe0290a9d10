#include "tessera/nn/schedule.h"

#include <cmath>
#include <numbers>

#include "tessera/base/detail/format.h"

namespace tessera::nn {

double WarmupCosine::operator()(int64_t step) const {
  if (step < 1 || warmup < 0 || !(floor >= 0 && floor <= 1)) {
    detail::fail(
        "WarmupCosine: step {} must be 1 or more, warmup {} at least 0 and floor {} from 0 to 1",
        step, warmup, floor);
  }
  if (step <= warmup) return static_cast<double>(step) / static_cast<double>(warmup);
  if (step >= steps) return floor;
  const double progress = static_cast<double>(step - warmup) / static_cast<double>(steps - warmup);
  return floor + (1 - floor) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace tessera::nn
