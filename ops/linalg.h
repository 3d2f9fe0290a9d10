#pragma once

// Products. Operands have one dtype. Cutting a summed dim gives a Partial.

#include <string_view>
#include <vector>

#include "tessera/ops/arguments.h"

namespace tessera {

/// With PyTorch's rules for vectors and for batch dims, which broadcast.
DTensor matmul(const DTensor& a, const DTensor& b);
/// x * weight^T + bias, with a weight of [out, in]. The bias may be undefined. A float32 `x`
/// also takes parameters of a half type, which are read as they are.
DTensor linear(const DTensor& x, const DTensor& weight, const DTensor& bias = {});
/// The first `sizes[0]` rows of `x`, [rows, k], times `weights[0]`, [k, n], the next `sizes[1]`
/// times `weights[1]`, and so on. The sizes add up to the rows, and the host waits for them. It
/// takes floating dtypes as `linear` does.
DTensor grouped_matmul(const DTensor& x, const DTensor& weights, const DTensor& sizes);
/// Each element of the vector `a` times each of the vector `b`. Their dtypes may differ.
DTensor outer(const DTensor& a, const DTensor& b);
/// Such as "bij,bjk->bik", with "..." and with diagonals. Operands are multiplied from the left.
DTensor einsum(std::string_view equation, const std::vector<DTensor>& operands);

}  // namespace tessera
