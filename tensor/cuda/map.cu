// Elementwise ops, conversions and fills. One kernel for each compute type holds the common ops.
// The rare ones have a kernel of their own, so that the others do not pay for their registers.

#include <cstring>

#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/detail/rare_math.h"
#include "tessera/tensor/detail/region.h"

namespace tessera::detail::cuda {
namespace {

constexpr int kMapDims = 6;
/// Stands for the op that leaves its operand as it is.
constexpr MapOp kIdentity = MapOp::count;

/// The neighbours in a row that one thread takes. Four floats make a 16-byte access.
template <class T>
constexpr int kWidth = std::is_same_v<T, float> ? 4 : 1;

struct MapOperand {
  Elements elements;
  /// Innermost first.
  int64_t strides[kMapDims];
  /// Each thread's neighbours are dense and aligned, and are floats of at most four bytes.
  bool packs;
  /// An operand without elements is this number, as float, double or int64.
  Pack<std::byte, 8> number;
};

struct MapArguments {
  /// The result, and then the inputs.
  MapOperand operands[4];
  int count;
  MapOp op;
  int dims;
  int64_t extents[kMapDims];
  int64_t packs_in_row;
  int64_t packs;
};

template <class T, int width>
__device__ void load_pack(const MapOperand& from, int64_t offset, int count, T (&values)[width]) {
  const Elements& elements = from.elements;
  if (elements.data == nullptr) {
    for (T& value : values) memcpy(&value, &from.number, sizeof value);
    return;
  }
  if constexpr (width > 1) {
    if (from.packs && count == width) {
      if (elements.dtype == DType::float32) {
        const auto pack = elements.at<Pack<float, width>>(offset / width);
        for (int i = 0; i < width; ++i) values[i] = pack.values[i];
      } else if (elements.dtype == DType::bfloat16) {
        const auto pack = elements.at<Pack<uint16_t, width>>(offset / width);
        for (int i = 0; i < width; ++i)
          values[i] = __bfloat162float(__nv_bfloat16_raw{pack.values[i]});
      } else {
        const auto pack = elements.at<Pack<uint16_t, width>>(offset / width);
        for (int i = 0; i < width; ++i) values[i] = __half2float(__half_raw{pack.values[i]});
      }
      return;
    }
  }
  for (int i = 0; i < width; ++i) {
    if (i < count) values[i] = elements.load<T>(offset + i * from.strides[0]);
  }
}

template <class T, int width>
__device__ void store_pack(const MapOperand& to, int64_t offset, int count,
                           const T (&values)[width]) {
  const Elements& elements = to.elements;
  if constexpr (width > 1) {
    if (to.packs && count == width) {
      if (elements.dtype == DType::float32) {
        Pack<float, width> pack;
        for (int i = 0; i < width; ++i) pack.values[i] = values[i];
        elements.at<Pack<float, width>>(offset / width) = pack;
      } else {
        Pack<uint16_t, width> pack;
        for (int i = 0; i < width; ++i) {
          pack.values[i] = elements.dtype == DType::bfloat16
                               ? __nv_bfloat16_raw(__float2bfloat16(values[i])).x
                               : __half_raw(__float2half(values[i])).x;
        }
        elements.at<Pack<uint16_t, width>>(offset / width) = pack;
      }
      return;
    }
  }
  for (int i = 0; i < width; ++i) {
    if (i < count) elements.store(offset + i * to.strides[0], values[i]);
  }
}

/// Replaces `x[0]` with `op` of the three, finding `op` in [first, last) by halving.
template <int first, int last, class T, int width>
__device__ __forceinline__ void apply_op(MapOp op, T (&x)[3][width]) {
  if constexpr (last - first > 1) {
    constexpr int middle = (first + last) / 2;
    static_cast<int>(op) < middle ? apply_op<first, middle>(op, x) : apply_op<middle, last>(op, x);
  } else if constexpr (constexpr auto known = static_cast<MapOp>(first); is_rare(known)) {
    x[0][0] = apply_rare<known>(x[0][0], x[1][0]);
  } else if constexpr (std::is_floating_point_v<T> || !needs_floats(known)) {
#pragma unroll
    for (int i = 0; i < width; ++i) x[0][i] = apply<known, T>(x[0][i], x[1][i], x[2][i]);
  }
}

template <class T, bool rare = false>
__global__ void map_kernel(const __grid_constant__ MapArguments a) {
  constexpr int width = kWidth<T>;
  for_each_item(a.packs, [&](int64_t pack) {
    int64_t row = a.dims == 1 ? 0 : pack / a.packs_in_row;
    const int64_t column = (pack - row * a.packs_in_row) * width;
    const auto count = static_cast<int>(lesser<int64_t>(width, a.extents[0] - column));
    int64_t offsets[4];
    for (int t = 0; t < 4; ++t) offsets[t] = column * a.operands[t].strides[0];
    for (int dim = 1; dim < a.dims; ++dim) {
      const int64_t above = dim + 1 == a.dims ? 0 : row / a.extents[dim];
      for (int t = 0; t < 4; ++t)
        offsets[t] += (row - above * a.extents[dim]) * a.operands[t].strides[dim];
      row = above;
    }
    T x[3][width] = {};
#pragma unroll
    for (int t = 1; t < 4; ++t) {
      if (t < a.count) load_pack(a.operands[t], offsets[t], count, x[t - 1]);
    }
    constexpr int kFirst = rare ? static_cast<int>(kFirstRareOp) : 0;
    constexpr int kLast = static_cast<int>(rare ? MapOp::count : kFirstRareOp);
    if (a.op != kIdentity) apply_op<kFirst, kLast>(a.op, x);
    store_pack(a.operands[0], offsets[0], count, x[0]);
  });
}

/// Merges the dims that all tensors step through evenly. False if too many are left.
bool merge_dims(std::span<const Tensor> tensors, MapArguments& a) {
  const Shape& shape = tensors[0].shape();
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    if (shape[dim] == 1) continue;
    int64_t strides[4] = {};
    bool merges = a.dims > 0;
    for (int t = 0; t < a.count; ++t) {
      const int own = dim - (shape.size() - tensors[t].ndim());
      if (own >= 0 && tensors[t].shape()[own] != 1) strides[t] = tensors[t].strides()[own];
      merges = merges && strides[t] == a.operands[t].strides[a.dims - 1] * a.extents[a.dims - 1];
    }
    if (merges) {
      a.extents[a.dims - 1] *= shape[dim];
      continue;
    }
    if (a.dims == kMapDims) return false;
    for (int t = 0; t < a.count; ++t) a.operands[t].strides[a.dims] = strides[t];
    a.extents[a.dims++] = shape[dim];
  }
  if (a.dims == 0) a.extents[a.dims++] = 1;
  return true;
}

bool is_packed(const MapOperand& operand, int width) {
  const DType dtype = operand.elements.dtype;
  const auto address = reinterpret_cast<uintptr_t>(operand.elements.data);
  return compute_type(dtype) == DType::float32 && operand.strides[0] == 1 &&
         address % (width * item_size(dtype)) == 0 &&
         std::all_of(operand.strides + 1, operand.strides + kMapDims,
                     [width](int64_t stride) { return stride % width == 0; });
}

/// `tensors` are the result and then the inputs.
void run_map(MapOp op, DType compute, std::span<const Tensor> tensors) {
  const Tensor& out = tensors[0];
  MapArguments a{.count = static_cast<int>(tensors.size()), .op = op};
  if (!merge_dims(tensors, a)) {
    std::vector<Tensor> dense = {Tensor::empty(out.shape(), out.dtype(), Device::cuda)};
    for (const Tensor& x : tensors.subspan(1))
      dense.push_back(x.ndim() == 0 ? x : x.expand(out.shape()).contiguous());
    run_map(op, compute, dense);
    return copy_region(Region(dense[0]), Region(out));
  }
  with_compute_type(is_rare(op) ? DType::float64 : compute, [&]<class T>(T) {
    for (int t = 0; t < a.count; ++t) {
      if (t > 0 && tensors[t].ndim() == 0 && tensors[t].device() == Device::cpu) {
        const T number = tensors[t].item<T>();
        std::memcpy(&a.operands[t].number, &number, sizeof number);
        continue;
      }
      a.operands[t].elements = Elements(tensors[t]);
      a.operands[t].packs = is_packed(a.operands[t], kWidth<T>);
    }
    a.packs_in_row = ceil_div(a.extents[0], kWidth<T>);
    a.packs = out.numel() / a.extents[0] * a.packs_in_row;
    launch(is_rare(op) ? map_kernel<double, true> : map_kernel<T>, thread_each(a.packs), a);
  });
}

template <class T>
struct FillArguments {
  Elements out;
  int64_t count;
  T value;
};

template <class T>
__global__ void fill_kernel(const __grid_constant__ FillArguments<T> a) {
  for_each_item(a.count, [&](int64_t i) { a.out.store(i, a.value); });
}

}  // namespace

void CudaKernels::map(MapOp op, DType compute, std::span<const Tensor* const> inputs,
                      const Tensor& out) const {
  Tensor tensors[4] = {out};
  for (size_t t = 0; t < inputs.size(); ++t) tensors[t + 1] = *inputs[t];
  run_map(op, compute, {tensors, inputs.size() + 1});
}

void CudaKernels::copy(const Tensor& from, const Tensor& out) const {
  // Without a conversion every bit is kept, those of NaN too.
  if (from.dtype() == out.dtype())
    return copy_region(Region(from.expand(out.shape())), Region(out));
  const Tensor tensors[] = {out, from};
  run_map(kIdentity, compute_type(from.dtype()), tensors);
}

void CudaKernels::fill(Scalar value, const Tensor& out) const {
  const Grid grid = thread_each(out.numel());
  if (std::bit_cast<uint64_t>(value.real()) == 0) {
    check(cudaMemsetAsync(on_gpu(out), 0, out.nbytes(), Gpu::current().stream()), "a fill");
  } else if (is_floating(value.dtype())) {
    launch(fill_kernel<double>, grid, {Elements(out), out.numel(), value.real()});
  } else {
    launch(fill_kernel<int64_t>, grid, {Elements(out), out.numel(), value.integer()});
  }
}

}  // namespace tessera::detail::cuda
