// The instructions of warpgroups.cuh. The layouts are those that the PTX manual gives for
// wgmma.mma_async, under "Register Fragments and Shared Memory Matrix Layouts".

#include <array>
#include <deque>
#include <vector>

#include "tests/cuda/emulation/shim.h"
// The shim comes before any kernel.
#include "tessera/tensor/cuda/warpgroups.cuh"

#include "tests/cuda/emulation/shared_memory.h"

namespace tessera::detail::cuda {
namespace {

using namespace emulation;

using Batch = std::vector<std::function<void()>>;

struct Batches {
  bool is_open = false;
  std::deque<Batch> under_way;
};

/// The calling thread's.
Batches& batches() {
  static auto* const of_threads = new std::array<Batches, 1024>;
  return (*of_threads)[thread_number()];
}

void defer(std::function<void()> product) {
  if (!batches().is_open) return violation("wgmma without a fence before it");
  batches().under_way.back().push_back(std::move(product));
}

/// The 16 x 16 squares of a matrix in shared memory, as the lanes of a warp read them together.
template <class Half>
class Operand {
 public:
  explicit Operand(uint64_t descriptor)
      : start_(field(descriptor, 0)),
        leading_(field(descriptor, 16)),
        stride_(field(descriptor, 32)) {
    if (descriptor >> 46 != uint64_t{1} << 16)
      violation("a descriptor without 128-byte swizzling, which is not emulated");
  }

  /// The eight halves from `column` on. Transposed, the rows run along k, and else the columns do.
  void read(unsigned row, unsigned column, bool transposed, float* to) const {
    const uint32_t plain = start_ + row / 8 * stride_ + row % 8 * 128 +
                           (transposed ? column / 64 * leading_ + column % 64 * 2 : column * 2);
    uint32_t pairs[4];
    std::memcpy(pairs, shared_chunk(plain ^ (plain >> 7 & 7) << 4), kChunkBytes);
    for (unsigned i = 0; i < 8; ++i) to[i] = half_in<Half>(pairs[i / 2], i % 2);
  }

 private:
  static uint32_t field(uint64_t descriptor, int first_bit) {
    return static_cast<uint32_t>(descriptor >> first_bit & 0x3FFF) << 4;
  }

  uint32_t start_;
  uint32_t leading_;
  uint32_t stride_;
};

/// A warp's part of one instruction. `b` is by column.
struct Matrices {
  float a[16][16];
  float b[128][16];
};
static_assert(sizeof(Matrices) <= kWarpBoardBytes);

Matrices& shared_by_warp() { return *static_cast<Matrices*>(warp_board()); }

/// Once each lane has written its part of `whole`.
void multiply(Matrices& whole, int columns, bool adds, float (*sum)[4]) {
  const unsigned lane = thread_number() % 32;
  if (lane == 0) controls.tensor_core_products += columns / 8;
  warp_barrier();
  if (controls.tensor_cores_are_wrong.load(std::memory_order_relaxed)) whole.b[0][15] = 0;
  for (int block = 0; block < columns / 8; ++block) {
    for (unsigned i = 0; i < 4; ++i) {
      sum[block][i] =
          (adds ? sum[block][i] : 0) +
          dot_of_16(whole.a[lane / 4 + i / 2 * 8], whole.b[block * 8 + lane % 4 * 2 + i % 2]);
    }
  }
}

}  // namespace

int warpgroup() { return static_cast<int>(thread_number() / 128); }

void publish_copies() { has_unpublished_copies() = false; }
void pin(float& /*x*/) {}
void pin(uint32_t& /*x*/) {}

void open_batch() {
  if (has_unpublished_copies()) violation("wgmma after a copy without a proxy fence");
  batches().is_open = true;
  batches().under_way.emplace_back();
}

void close_batch() { batches().is_open = false; }

template <int kLeft>
void wait_for_batches() {
  for (auto& all = batches().under_way; all.size() > kLeft; all.pop_front()) {
    for (const auto& product : all.front()) product();
  }
}

template <class Half, int kColumns>
void multiply_rows_async(float (*sum)[4], uint64_t a, uint64_t b, bool adds) {
  defer([=] {
    const unsigned lane = thread_number() % 32;
    const unsigned column = lane % 2 * 8;
    Matrices& whole = shared_by_warp();
    Operand<Half>(a).read(thread_number() / 32 % 4 * 16 + lane / 2, column, false,
                          &whole.a[lane / 2][column]);
    for (unsigned row = lane / 2; row < kColumns; row += 16)
      Operand<Half>(b).read(row, column, false, &whole.b[row][column]);
    multiply(whole, kColumns, adds, sum);
  });
}

template <class Half, int kColumns>
void multiply_add_async(float (*sum)[4], const uint32_t (&a)[4], uint64_t b) {
  defer([=, &a] {
    const unsigned lane = thread_number() % 32;
    Matrices& whole = shared_by_warp();
    for (unsigned i = 0; i < 8; ++i) {
      whole.a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] =
          half_in<Half>(a[i / 2], i % 2);
    }
    for (unsigned column = lane / 16 * 8; column < kColumns; column += 16) {
      float row[8];
      Operand<Half>(b).read(lane % 16, column, true, row);
      for (unsigned i = 0; i < 8; ++i) whole.b[column + i][lane % 16] = row[i];
    }
    multiply(whole, kColumns, true, sum);
  });
}

template void wait_for_batches<0>();
template void wait_for_batches<1>();

#define TESSERA_INSTANCES(Half)                                                            \
  template void multiply_rows_async<Half, 32>(float(*)[4], uint64_t, uint64_t, bool);      \
  template void multiply_rows_async<Half, 64>(float(*)[4], uint64_t, uint64_t, bool);      \
  template void multiply_rows_async<Half, 128>(float(*)[4], uint64_t, uint64_t, bool);     \
  template void multiply_add_async<Half, 64>(float(*)[4], const uint32_t(&)[4], uint64_t); \
  template void multiply_add_async<Half, 128>(float(*)[4], const uint32_t(&)[4], uint64_t);
TESSERA_INSTANCES(__half)
TESSERA_INSTANCES(__nv_bfloat16)

}  // namespace tessera::detail::cuda
