#pragma once

#include <vector>

namespace tessera::detail {

/// How many consecutive parts each stage takes, so that the costliest stage costs least. Among
/// such ways it is the most even, and earlier stages, which hold more activations, take fewer. For
/// example, three stages divide the costs 1 4 4 4 4 6 as 1 4 4, 4 4 and 6.
std::vector<int> balanced_counts(const std::vector<double>& costs, int stages);

}  // namespace tessera::detail
