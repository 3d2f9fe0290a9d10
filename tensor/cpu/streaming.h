#pragma once

#include "tessera/tensor/detail/region.h"

namespace tessera::detail::cpu {

/// A tensor of this size will have left a core's caches before it is read again, so unpacking into
/// it writes straight to memory.
constexpr int64_t kStreamedBytes = int64_t{4} << 20;

/// `pack` that writes straight to memory at any size.
void pack_past_caches(const Region& from, int64_t first, int64_t count, std::byte* out);

}  // namespace tessera::detail::cpu
