#pragma once

#include "tessera/context_parallel/detail/arrangement.h"

namespace tessera::detail {

/// The results of attention's backward op, in ops that can be differentiated. Unlike the kernel, it
/// holds all scores at once.
std::vector<DTensor> compose_attention_backward(const std::vector<DTensor>& operands,
                                                const AttentionSettings& settings);

}  // namespace tessera::detail
