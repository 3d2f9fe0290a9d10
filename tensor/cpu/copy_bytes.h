#pragma once

#include <cstddef>
#include <cstdint>

namespace tessera::detail::cpu {

/// `memcpy` for rows that may be long, and as fast at any two addresses. They must not overlap,
/// unless they are the same.
void copy_bytes(std::byte* to, const std::byte* from, int64_t bytes);

}  // namespace tessera::detail::cpu
