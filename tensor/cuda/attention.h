#pragma once

#include <cstdint>

namespace tessera::detail::cuda {

/// How many of the calling rank's calls of attention, forward or backward, went each way.
struct AttentionCalls {
  int64_t fused = 0;
  int64_t tiled = 0;
};
AttentionCalls& attention_calls();

}  // namespace tessera::detail::cuda
