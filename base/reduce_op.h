#pragma once

#include <cstdint>
#include <string_view>

namespace tessera {

/// How values combine. Max and min keep NaN. On bool, sum and max are OR, prod and min are AND.
/// Avg needs a floating type.
enum class ReduceOp : uint8_t { sum, avg, max, min, prod };

std::string_view to_string(ReduceOp op);
ReduceOp parse_reduce_op(std::string_view name);

}  // namespace tessera
