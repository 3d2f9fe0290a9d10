#pragma once

// When a thread may read or write 16 bytes at a time.

#include "tessera/tensor/tensor.h"

namespace tessera::detail::cuda {

/// The columns that a thread takes together.
constexpr int kPackWidth = 8;

inline bool is_aligned_address(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

/// Whether all packs of neighbours in the last dim start at such an address.
inline bool has_aligned_packs(const Tensor& x) {
  if (!x.defined()) return true;
  bool aligned = is_aligned_address(x.bytes());
  for (int dim = 0; dim + 1 < x.ndim(); ++dim)
    aligned = aligned && (x.size(dim) == 1 || x.strides()[dim] % kPackWidth == 0);
  return aligned;
}

}  // namespace tessera::detail::cuda
