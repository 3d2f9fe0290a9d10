#pragma once

#include <cstdint>
#include <string>

#include "tessera/checkpoint/detail/index.h"

namespace tessera::detail {

constexpr uint64_t kWeightModulus = (uint64_t{1} << 61) - 1;

/// A hash that adds up: selections that hold each element of a tensor n times weigh n times the
/// whole, modulo `kWeightModulus`.
uint64_t selection_weight(const Selection& indices);

/// Empty if the listed pieces hold each element once, and otherwise what is wrong with them.
std::string coverage_fault(const IndexedTensor& tensor);

}  // namespace tessera::detail
