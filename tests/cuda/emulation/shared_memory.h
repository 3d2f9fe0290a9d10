#pragma once

// What the doubles of the tensor cores share.

#include <bit>

#include <cuda_fp16.h>

#include "tests/cuda/emulation/emulation.h"
#include "tests/cuda/emulation/threads.h"

namespace emulation {

/// Not zero, so that a kernel that forgets to add it is found out.
constexpr uint32_t kSharedBase = 1024;
constexpr size_t kChunkBytes = 16;

/// Whether the calling thread has copied to shared memory since its last proxy fence.
inline bool& has_unpublished_copies() {
  static constinit bool of_threads[1024] = {};
  return of_threads[thread_number()];
}

inline std::byte* shared_chunk(uint32_t address) {
  const std::span<std::byte> shared = dynamic_shared_memory();
  if (address % kChunkBytes != 0 || address < kSharedBase ||
      address - kSharedBase + kChunkBytes > shared.size()) {
    violation("an access to shared memory that is misaligned or out of bounds");
    return shared.data();
  }
  return &shared[address - kSharedBase];
}

template <class Half>
float half_in(uint32_t pair, unsigned place) {
  const auto bits = static_cast<uint16_t>(pair >> (16 * place));
  if constexpr (std::is_same_v<Half, __half>) return __half2float(__half_raw{bits});
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

inline float dot_of_16(const float* a, const float* b) {
  float terms[4];
  for (int k = 0; k < 4; ++k)
    terms[k] = a[k] * b[k] + a[k + 4] * b[k + 4] + a[k + 8] * b[k + 8] + a[k + 12] * b[k + 12];
  return terms[0] + terms[2] + (terms[1] + terms[3]);
}

}  // namespace emulation
