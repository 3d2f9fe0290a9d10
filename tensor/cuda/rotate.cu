#include "tessera/tensor/cuda/packs.cuh"

namespace tessera::detail::cuda {
namespace {

/// An [i, j, k, depth] with dense rows.
template <class Stored>
struct StridedRows {
  explicit StridedRows(const Tensor& x)
      : data(on_gpu<Stored>(x)), strides{x.strides()[0], x.strides()[1], x.strides()[2]} {}

  __device__ Stored* row(int64_t i, int64_t j, int64_t k) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2];
  }

  Stored* data;
  int64_t strides[3];
};

template <class Stored, class T>
struct RotateArguments {
  StridedRows<Stored> x;
  StridedRows<T> cosines;
  StridedRows<T> sines;
  StridedRows<Stored> out;
  /// Of half a row.
  RowPacks packs;
  int64_t all_packs;
  int64_t j_extent;
  int64_t k_extent;
  int64_t half;
  T sign;
};

template <class Stored, class T>
__global__ void rotate_kernel(const __grid_constant__ RotateArguments<Stored, T> a) {
  for_each_item(a.all_packs, [&](int64_t pack) {
    const int64_t row = pack / a.packs.count();
    const Columns columns = a.packs.at(pack - row * a.packs.count());
    const int64_t plane = row / a.k_extent;
    const int64_t batch = plane / a.j_extent;
    const auto row_of = [&](const auto& rows) {
      return rows.row(batch, plane - batch * a.j_extent, row - plane * a.k_extent);
    };
    const RowPack<T> first = columns.load<T>(row_of(a.x));
    const RowPack<T> second = columns.load<T>(row_of(a.x) + a.half);
    const RowPack<T> cosines = columns.load<T>(row_of(a.cosines));
    const RowPack<T> sines = columns.load<T>(row_of(a.sines));
    columns.store(row_of(a.out),
                  [&](int i) { return first[i] * cosines[i] - second[i] * (a.sign * sines[i]); });
    columns.store(row_of(a.out) + a.half,
                  [&](int i) { return second[i] * cosines[i] + first[i] * (a.sign * sines[i]); });
  });
}

}  // namespace

void CudaKernels::rotate(const Tensor& x, const Tensor& cosines, const Tensor& sines,
                         bool backwards, const Tensor& out) const {
  const Shape& shape = out.shape();
  const int64_t half = shape[3] / 2;
  const RowPacks packs = RowPacks::of(half, x, cosines, sines, out);
  const int64_t all_packs = shape[0] * shape[1] * shape[2] * packs.count();
  with_stored_float(x.dtype(), [&]<class Stored, class T> {
    launch(rotate_kernel<Stored, T>, thread_each(all_packs),
           {StridedRows<Stored>(x), StridedRows<T>(cosines), StridedRows<T>(sines),
            StridedRows<Stored>(out), packs, all_packs, shape[1], shape[2], half,
            T(backwards ? -1 : 1)});
  });
}

}  // namespace tessera::detail::cuda
