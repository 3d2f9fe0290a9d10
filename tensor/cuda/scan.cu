#include "tessera/tensor/cuda/lines.cuh"
#include "tessera/tensor/detail/scan_math.h"

namespace tessera::detail::cuda {
namespace {

template <class T>
struct ScanArguments {
  Lines lines;
  MapOp step;
  ScanTotal<T> start;
  const T* x;
  /// The total of each part. A first launch without `out` writes them, and the second reads them.
  ScanTotal<T>* totals;
  T* out;
};

template <class T>
__global__ void scan_kernel(const __grid_constant__ ScanArguments<T> a) {
  __shared__ ScanTotal<T> sums[kBlockThreads];
  const unsigned slot = Lines::slot();
  const int64_t inner = a.lines.inner;
  const auto join = [&](ScanTotal<T> earlier, ScanTotal<T> later) {
    return scan_step(a.step, earlier, later);
  };
  for (int64_t block = blockIdx.x; block < a.lines.blocks; block += gridDim.x) {
    const Lines::Share share = a.lines.share(block);
    ScanTotal<T> before = a.start;
    for (int64_t part = 0; a.out && share.has_line && part < share.part; ++part) {
      before = join(before, a.totals[share.first_part + part * inner]);
    }
    for (int64_t first = share.begin; first < share.end; first += blockDim.y) {
      const int64_t i = first + threadIdx.y;
      const bool inside = share.has_line && i < share.end;
      ScanTotal<T> sum = inside ? static_cast<ScanTotal<T>>(a.x[share.start + i * inner]) : a.start;
      for (unsigned reach = 1; reach < blockDim.y; reach *= 2) {
        sums[slot] = sum;
        __syncthreads();
        if (threadIdx.y >= reach) sum = join(sums[slot - reach * blockDim.x], sum);
        __syncthreads();
      }
      if (inside && a.out) a.out[share.start + i * inner] = static_cast<T>(join(before, sum));
      sums[slot] = sum;
      __syncthreads();
      before = join(before, sums[slot + (blockDim.y - 1 - threadIdx.y) * blockDim.x]);
      __syncthreads();
    }
    if (!a.out && share.has_line && threadIdx.y == 0)
      a.totals[share.first_part + share.part * inner] = before;
  }
}

}  // namespace

void CudaKernels::scan(MapOp step, const Tensor& x, const Tensor& out) const {
  // Parts cost a second pass, so they are only for lines too few to fill the GPU.
  constexpr int64_t kBlocksWanted = 512;
  const int64_t whole_lines = Lines(x.shape(), 16, 1).blocks;
  const Lines lines(x.shape(), 16, ceil_div(kBlocksWanted, whole_lines));
  const Tensor totals = lines.parts == 1 ? Tensor()
                                         : Tensor::empty({lines.outer, lines.parts, lines.inner},
                                                         DType::int64, Device::cuda);
  with_compute_type(x.dtype(), [&]<class T>(T) {
    ScanArguments<T> a{
        lines,  step, scan_start<ScanTotal<T>>(step), on_gpu<T>(x), on_gpu<ScanTotal<T>>(totals),
        nullptr};
    if (lines.parts > 1) launch(scan_kernel<T>, lines.grid(), a);
    a.out = on_gpu<T>(out);
    launch(scan_kernel<T>, lines.grid(), a);
  });
}

}  // namespace tessera::detail::cuda
