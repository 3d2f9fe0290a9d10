// Elementwise ops, conversions and fills. One kernel for each compute type holds the common ops.
// The rare ones have a kernel of their own, so that the others do not pay for their registers.

#include <cstring>

#include "tessera/tensor/cuda/packs.cuh"
#include "tessera/tensor/detail/rare_math.h"
#include "tessera/tensor/detail/region.h"

namespace tessera::detail::cuda {
namespace {

constexpr int kMapDims = 6;
/// Stands for the op that leaves its operand as it is.
constexpr MapOp kIdentity = MapOp::count;

/// How many elements a thread takes.
template <class T>
constexpr int kWidth = std::is_same_v<T, float> ? kPackWidth : 1;

struct MapOperand {
  Elements elements;
  /// Innermost first.
  int64_t strides[kMapDims];
  /// Its rows are dense and aligned, and hold floats of at most four bytes.
  bool is_aligned;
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
  RowPacks row_packs;
  int64_t packs_in_row;
  int64_t packs;
};

__device__ __forceinline__ bool moves_together(const MapOperand& operand, const Columns& columns) {
  return operand.is_aligned && columns.are_aligned;
}

/// The bits of a pack that moves together. All inputs' are asked for before any is converted, so
/// that their loads travel at once.
struct PackBits {
  __device__ __forceinline__ void load(const Elements& from, int64_t first) {
    const bool is_wide = from.dtype == DType::float32;
    const auto* stored =
        reinterpret_cast<const Pack<uint32_t, 4>*>(from.data + first * (is_wide ? 4 : 2));
    parts[0] = stored[0];
    if (is_wide) parts[1] = stored[1];
  }

  __device__ __forceinline__ void convert(DType dtype, float (&values)[kPackWidth]) const {
    const auto set_all = [&](const auto& value) {
#pragma unroll
      for (int i = 0; i < kPackWidth; ++i) values[i] = value(i);
    };
    const auto narrow = [&](int i) { return static_cast<uint16_t>(parts[0][i / 2] >> i % 2 * 16); };
    if (dtype == DType::float32)
      return set_all([&](int i) { return std::bit_cast<float>(parts[i / 4][i % 4]); });
    if (dtype == DType::float16)
      return set_all([&](int i) { return __half2float(__half_raw{narrow(i)}); });
    set_all([&](int i) { return __bfloat162float(__nv_bfloat16_raw{narrow(i)}); });
  }

  Pack<uint32_t, 4> parts[2] = {};
};

/// `row` is the offset of the columns' row.
template <class T, int width>
__device__ __forceinline__ void load_pack(const MapOperand& from, int64_t row,
                                          const Columns& columns, const PackBits& bits,
                                          T (&values)[width]) {
  const auto load_each = [&](const auto& value) {
#pragma unroll
    for (int i = 0; i < width; ++i) {
      if (i < columns.count) values[i] = value(row + columns.at(i) * from.strides[0]);
    }
  };
  const Elements& elements = from.elements;
  if (elements.data == nullptr) {
    for (T& value : values) memcpy(&value, &from.number, sizeof value);
  } else if constexpr (width == 1) {
    load_each([&](int64_t at) { return elements.load<T>(at); });
  } else if (moves_together(from, columns)) {
    bits.convert(elements.dtype, values);
  } else {
    elements.as_stored(
        [&](const auto* data) { load_each([&](int64_t at) { return converted<T>(data[at]); }); });
  }
}

template <class T, int width>
__device__ __forceinline__ void store_pack(const MapOperand& to, int64_t row,
                                           const Columns& columns, const T (&values)[width]) {
  if constexpr (width > 1) {
    if (moves_together(to, columns)) {
      const Columns whole{columns.first, 1, width, true};
      return to.elements.as_floats(
          [&](auto* data) { whole.store(data + row, [&](int i) { return values[i]; }); });
    }
  }
#pragma unroll
  for (int i = 0; i < width; ++i) {
    if (i < columns.count) to.elements.store(row + columns.at(i) * to.strides[0], values[i]);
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
    const int64_t in_row = pack - row * a.packs_in_row;
    const Columns columns = width > 1 ? a.row_packs.at(in_row) : Columns{in_row, 1, 1, false};
    int64_t offsets[4] = {};
#pragma unroll 1
    for (int dim = 1; dim < a.dims; ++dim) {
      const int64_t above = dim + 1 == a.dims ? 0 : row / a.extents[dim];
      for (int t = 0; t < 4; ++t)
        offsets[t] += (row - above * a.extents[dim]) * a.operands[t].strides[dim];
      row = above;
    }
    PackBits bits[3];
#pragma unroll
    for (int t = 1; t < 4; ++t) {
      if (moves_together(a.operands[t], columns))
        bits[t - 1].load(a.operands[t].elements, offsets[t] + columns.first);
    }
    T x[3][width] = {};
#pragma unroll
    for (int t = 1; t < 4; ++t) {
      if (t < a.count) load_pack(a.operands[t], offsets[t], columns, bits[t - 1], x[t - 1]);
    }
    constexpr int kFirst = rare ? static_cast<int>(kFirstRareOp) : 0;
    constexpr int kLast = static_cast<int>(rare ? MapOp::count : kFirstRareOp);
    if (a.op != kIdentity) apply_op<kFirst, kLast>(a.op, x);
    store_pack(a.operands[0], offsets[0], columns, x[0]);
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

bool is_aligned(const MapOperand& operand) {
  return compute_type(operand.elements.dtype) == DType::float32 && operand.strides[0] == 1 &&
         is_aligned_address(operand.elements.data) &&
         std::all_of(operand.strides + 1, operand.strides + kMapDims,
                     [](int64_t stride) { return stride % kPackWidth == 0; });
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
      a.operands[t].is_aligned = is_aligned(a.operands[t]);
    }
    a.row_packs = RowPacks(a.extents[0], a.operands[0].is_aligned, true);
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
