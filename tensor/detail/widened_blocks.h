#pragma once

#include <cstdint>

namespace tessera::detail {

/// The CPU multiplies half types in float32, on wide copies of blocks with at most this side.
constexpr int64_t kSideOfWidenedBlock = 1024;

}  // namespace tessera::detail
