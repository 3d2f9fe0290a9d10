// Reductions use no atomics, so a run repeats bit for bit.

#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/cuda/lines.cuh"
#include "tessera/tensor/detail/region.h"

namespace tessera::detail::cuda {
namespace {

constexpr int kTermsAtOnce = 8;

template <class T>
struct ReduceArguments {
  Lines lines;
  MapOp step;
  T identity;
  Elements x;
  /// [outer, parts, inner]
  T* out;
};

template <class T>
__global__ void reduce_kernel(const __grid_constant__ ReduceArguments<T> a) {
  __shared__ T partial[kBlockThreads];
  const unsigned slot = Lines::slot();
  for (int64_t block = blockIdx.x; block < a.lines.blocks; block += gridDim.x) {
    const Lines::Share share = a.lines.share(block);
    T value = a.identity;
    // Between branches for the dtype or the step, loads could not travel together.
    a.x.as_stored([&](const auto* x) {
#pragma unroll 1
      for (int64_t first = share.begin + threadIdx.y; first < (share.has_line ? share.end : 0);
           first += kTermsAtOnce * blockDim.y) {
        T terms[kTermsAtOnce];
#pragma unroll
        for (int i = 0; i < kTermsAtOnce; ++i) {
          const int64_t at = first + i * blockDim.y;
          terms[i] = converted<T>(x[share.start + lesser(at, share.end - 1) * a.lines.inner]);
        }
#pragma unroll
        for (int i = 0; i < kTermsAtOnce; ++i) {
          if (first + i * blockDim.y < share.end) value = reduction_step(a.step, value, terms[i]);
        }
      }
    });
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
      partial[slot] = value;
      __syncthreads();
      if (threadIdx.y < half)
        value = reduction_step(a.step, value, partial[slot + half * blockDim.x]);
      __syncthreads();
    }
    if (share.has_line && threadIdx.y == 0)
      a.out[share.first_part + share.part * a.lines.inner] = value;
  }
}

struct CombineArguments {
  ReduceOp op;
  Elements terms;
  int64_t members;
  int64_t count;
  Elements out;
};

template <class T>
__global__ void combine_kernel(const __grid_constant__ CombineArguments a) {
  for_each_item(a.count, [&](int64_t i) {
    T value = a.terms.load<T>(i);
    for (int64_t member = 1; member < a.members; ++member) {
      value = reduction_step(step_of(a.op), value, a.terms.load<T>(member * a.count + i));
    }
    a.out.store(i, a.op == ReduceOp::avg ? value / static_cast<T>(a.members) : value);
  });
}

}  // namespace

void CudaKernels::reduce(ReduceOp op, Scalar identity, const Tensor& x, const Tensor& out) const {
  // No thread adds many terms in a row, so a sum's error grows with the logarithm of its length.
  const Lines lines(x.shape(), 64, INT64_MAX / 2);
  const Tensor parts = lines.parts == 1 ? out
                                        : Tensor::empty({lines.outer, lines.parts, lines.inner},
                                                        out.dtype(), Device::cuda);
  with_compute_type(out.dtype(), [&]<class T>(T) {
    const T start = std::is_integral_v<T> ? static_cast<T>(identity.integer())
                                          : static_cast<T>(identity.real());
    launch(reduce_kernel<T>, lines.grid(),
           {lines, step_of(op), start, Elements(x), on_gpu<T>(parts)});
  });
  if (lines.parts > 1) reduce(op, identity, parts, out);
}

void combine_rows(ReduceOp op, const Tensor& terms, std::byte* out, cudaStream_t stream) {
  const int64_t count = terms.shape()[1];
  if (is_complex(terms.dtype()))
    return combine_rows(op, terms.view_as_real().reshape({terms.shape()[0], 2 * count}), out,
                        stream);
  with_compute_type(compute_type(terms.dtype()), [&]<class T>(T) {
    launch(combine_kernel<T>, thread_each(count),
           {op, Elements(terms), terms.shape()[0], count, Elements(out, terms.dtype())}, stream);
  });
}

void CudaKernels::combine(ReduceOp op, DType dtype, std::span<const std::byte* const> terms,
                          int64_t count, std::byte* out) const {
  const Tensor rows = Tensor::empty({std::ssize(terms), count}, dtype, Device::cuda);
  for (int64_t i = 0; i < std::ssize(terms); ++i) unpack(terms[i], Region(rows), i * count, count);
  combine_rows(op, rows, out, Gpu::current().stream());
}

}  // namespace tessera::detail::cuda
