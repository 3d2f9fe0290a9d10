// The instructions of tensor_cores.cuh. The places of a fragment's elements are those that the PTX
// manual gives under "Matrix Fragments for mma.m16n8k16 with floating point type" and "ldmatrix".

#include <array>
#include <cmath>
#include <vector>

#include "tests/cuda/emulation/shim.h"
// The shim comes before any kernel.
#include "tessera/tensor/cuda/tensor_cores.cuh"

#include "tests/cuda/emulation/shared_memory.h"

namespace tessera::detail::cuda {
namespace {

using namespace emulation;

struct Copy {
  std::byte* to;
  const void* from;
};

/// The calling thread's.
std::vector<Copy>& copies_under_way() {
  static auto* const of_threads = new std::array<std::vector<Copy>, 1024>;
  return (*of_threads)[thread_number()];
}

}  // namespace

uint32_t shared_memory() { return kSharedBase; }

float2 load_shared(uint32_t from) {
  float2 pair;
  std::memcpy(&pair, shared_chunk(from / kChunkBytes * kChunkBytes) + from % kChunkBytes,
              sizeof pair);
  return pair;
}

void copy_async(uint32_t to, const void* from, bool reads) {
  if (reinterpret_cast<uintptr_t>(from) % kChunkBytes != 0)
    violation("cp.async from a misaligned address");
  // It may arrive at any time, so until the wait the place holds neither the old nor the new.
  std::memset(shared_chunk(to), 0xFF, kChunkBytes);
  copies_under_way().push_back({shared_chunk(to), reads ? from : nullptr});
}

void wait_for_copies() {
  for (const auto& [to, from] : copies_under_way())
    from ? std::memcpy(to, from, kChunkBytes) : std::memset(to, 0, kChunkBytes);
  if (!copies_under_way().empty()) has_unpublished_copies() = true;
  copies_under_way().clear();
}

template <bool kTransposed>
void load_blocks(uint32_t row, uint32_t (&blocks)[4]) {
  const unsigned lane = thread_number() % 32;
  auto& rows = *static_cast<uint16_t(*)[32][8]>(warp_board());
  std::memcpy(rows[lane], shared_chunk(row), kChunkBytes);
  warp_barrier();
  for (unsigned block = 0; block < 4; ++block) {
    const auto element = [&](unsigned i) -> uint32_t {
      const unsigned across = lane % 4 * 2 + i;
      return kTransposed ? rows[8 * block + across][lane / 4] : rows[8 * block + lane / 4][across];
    };
    blocks[block] = element(1) << 16 | element(0);
  }
}

template <class Half>
void multiply_add(float (&sum)[4], const uint32_t (&a)[4], uint32_t b_top, uint32_t b_bottom) {
  struct Matrices {
    float a[16][16];
    /// By column.
    float b[8][16];
  };
  static_assert(sizeof(Matrices) <= kWarpBoardBytes);
  auto& whole = *static_cast<Matrices*>(warp_board());
  const unsigned group = thread_number() % 32 / 4;
  const unsigned in_group = thread_number() % 4;
#pragma GCC unroll 8
  for (unsigned i = 0; i < 8; ++i) {
    whole.a[i % 4 < 2 ? group : group + 8][in_group * 2 + i % 2 + (i < 4 ? 0 : 8)] =
        half_in<Half>(a[i / 2], i % 2);
    if (i < 4)
      whole.b[group][in_group * 2 + i % 2 + (i < 2 ? 0 : 8)] =
          half_in<Half>(i < 2 ? b_top : b_bottom, i % 2);
  }
  if (group == 0 && in_group == 0) ++controls.tensor_core_products;
  warp_barrier();
  if (controls.tensor_cores_are_wrong.load(std::memory_order_relaxed)) whole.b[0][15] = 0;
  for (unsigned i = 0; i < 4; ++i)
    sum[i] += dot_of_16(whole.a[i < 2 ? group : group + 8], whole.b[in_group * 2 + i % 2]);
}

float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

template void load_blocks<false>(uint32_t, uint32_t (&)[4]);
template void load_blocks<true>(uint32_t, uint32_t (&)[4]);
template void multiply_add<__half>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void multiply_add<__nv_bfloat16>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);

}  // namespace tessera::detail::cuda
