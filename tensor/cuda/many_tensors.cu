// Kernels over dozens of contiguous floating tensors at once, since most are too small to be worth
// a launch each. A block takes a chunk of one of them.

#include "tessera/tensor/cuda/device.h"
#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/cuda/teams.cuh"
#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail::cuda {
namespace {

/// So many loads of a thread are under way at once.
constexpr int kInFlight = 8;
constexpr int64_t kListChunk = 4 * kInFlight * kBlockThreads;

struct ListedTensor {
  Elements elements;
  int64_t count;
  /// Of this tensor, among the chunks and the elements of all.
  int64_t first_chunk;
  int64_t first_element;
};

template <class Action>
struct ListArguments {
  Action action;
  int count;
  int64_t chunks_end;
  ListedTensor tensors[96];
};

template <class T, class Action>
__device__ void act_on_chunk(const Action& action, const ListedTensor& x, int64_t chunk) {
  const int64_t begin = (chunk - x.first_chunk) * kListChunk;
  const int64_t end = lesser(begin + kListChunk, x.count);
  T total = 0;
#pragma unroll 1
  for (int64_t first = begin + threadIdx.x; first < end; first += kInFlight * kBlockThreads) {
    T values[kInFlight];
    x.elements.as_floats([&](const auto* stored) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        values[i] = converted<T>(stored[lesser(first + i * kBlockThreads, end - 1)]);
    });
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kBlockThreads < end)
        action.take(x, first + i * kBlockThreads, values[i], total);
    }
  }
  action.finish(chunk, total);
}

template <class Action>
__global__ void list_kernel(const __grid_constant__ ListArguments<Action> a) {
  if (a.action.is_needless()) return;
  int number = 0;
  for (int64_t chunk = a.tensors[0].first_chunk + blockIdx.x; chunk < a.chunks_end;
       chunk += gridDim.x) {
    while (number + 1 < a.count && a.tensors[number + 1].first_chunk <= chunk) ++number;
    const ListedTensor x = a.tensors[number];
    x.elements.dtype == DType::float64 ? act_on_chunk<double>(a.action, x, chunk)
                                       : act_on_chunk<float>(a.action, x, chunk);
  }
}

template <class Action>
void act_on_all(std::span<const Tensor> tensors, const Action& action) {
  ListArguments<Action> a{action};
  const auto flush = [&] {
    if (a.count > 0)
      launch(list_kernel<Action>, {a.chunks_end - a.tensors[0].first_chunk, dim3(kBlockThreads)},
             a);
    a.count = 0;
  };
  int64_t elements = 0;
  for (const Tensor& x : tensors) {
    if (x.numel() == 0) continue;
    a.tensors[a.count++] = {Elements(x), x.numel(), a.chunks_end, elements};
    a.chunks_end += ceil_div(x.numel(), kListChunk);
    elements += x.numel();
    if (a.count == std::ssize(a.tensors)) flush();
  }
  flush();
}

struct ElementwiseAction {
  __device__ static bool is_needless() { return false; }
  __device__ static void finish(int64_t /*chunk*/, double /*total*/) {}
};

struct Concatenation : ElementwiseAction {
  template <class T>
  __device__ void take(const ListedTensor& x, int64_t i, T value, T& /*total*/) const {
    out.store_float(x.first_element + i, value);
  }

  Elements out;
};

struct Scaling : ElementwiseAction {
  __device__ bool is_needless() const { return *factor == 1; }

  template <class T>
  __device__ void take(const ListedTensor& x, int64_t i, T value, T& /*total*/) const {
    x.elements.store_float(i, value * static_cast<T>(*factor));
  }

  const double* factor;
};

struct Magnitudes : ElementwiseAction {
  template <class T>
  __device__ void take(const ListedTensor& /*x*/, int64_t /*i*/, T value, T& total) const {
    total = largest ? apply<MapOp::maximum, T>(total, std::abs(value), 0) : total + value * value;
  }

  __device__ void finish(int64_t chunk, double total) const {
    total = largest ? team_reduce<MapOp::maximum>(total) : team_reduce<MapOp::add>(total);
    if (threadIdx.x == 0) of_chunks[chunk] = total;
  }

  /// And else the sum of the squares.
  bool largest;
  double* of_chunks;
};

}  // namespace

void concatenate(std::span<const Tensor> tensors, const Tensor& out) {
  act_on_all(tensors, Concatenation{{}, Elements(out)});
}

void scale_all(std::span<const Tensor> tensors, const Tensor& factor) {
  act_on_all(tensors, Scaling{{}, on_gpu<double>(factor)});
}

Tensor total_magnitude(std::span<const Tensor> tensors, bool largest) {
  int64_t chunks = 0;
  for (const Tensor& x : tensors) chunks += ceil_div(x.numel(), kListChunk);
  if (chunks == 0) return Tensor::zeros({1, 1, 1}, DType::float64, Device::cuda);
  const Tensor of_chunks = Tensor::empty({1, 1, chunks}, DType::float64, Device::cuda);
  act_on_all(tensors, Magnitudes{{}, largest, on_gpu<double>(of_chunks)});
  return local::reduce(largest ? ReduceOp::max : ReduceOp::sum, of_chunks, {2}, DType::float64);
}

}  // namespace tessera::detail::cuda
