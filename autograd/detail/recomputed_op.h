#pragma once

#include <functional>
#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera::detail {

using OpFunction = std::function<std::vector<DTensor>(const std::vector<DTensor>&)>;

/// `recompute` for one op, whose results are made again too when a later op has saved them. So a
/// chain of such calls keeps only its first operands, and backward runs no more of it than it
/// needs.
std::vector<DTensor> recompute_with_results(const OpFunction& op,
                                            const std::vector<DTensor>& operands);

/// Whether that is running an op. Its attributes must then hold no saved tensor, whose recipe would
/// hold them in turn.
bool is_in_recomputed_op();

/// Ends such a chain at `x`, whose data is kept from now on.
void keep_for_backward(const DTensor& x);

}  // namespace tessera::detail
