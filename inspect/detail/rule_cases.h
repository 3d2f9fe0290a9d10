#pragma once

#include <vector>

#include "tessera/placements/placement.h"
#include "tessera/tensor/tensor.h"

namespace tessera::detail {

/// The placements of each input.
using RuleCase = std::vector<Placements>;

/// The cases that the rule checker runs on one mesh, the plainest first.
std::vector<RuleCase> rule_cases(const std::vector<Tensor>& inputs, const Shape& mesh, int drawn,
                                 uint64_t seed);

}  // namespace tessera::detail
