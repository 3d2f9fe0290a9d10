#include "tessera/tensor/cuda/elements.cuh"

namespace tessera::detail::cuda {
namespace {

/// An [i, j, k, depth] with dense rows.
struct StridedRows {
  explicit StridedRows(const Tensor& x)
      : elements(x), strides{x.strides()[0], x.strides()[1], x.strides()[2]} {}

  __device__ int64_t offset(int64_t i, int64_t j, int64_t k) const {
    return i * strides[0] + j * strides[1] + k * strides[2];
  }

  Elements elements;
  int64_t strides[3];
};

struct RotateArguments {
  StridedRows x;
  StridedRows cosines;
  StridedRows sines;
  StridedRows out;
  int64_t pairs;
  int64_t j_extent;
  int64_t k_extent;
  int64_t half;
  float sign;
};

template <class T>
__global__ void rotate_kernel(const __grid_constant__ RotateArguments a) {
  for_each_item(a.pairs, [&](int64_t pair) {
    const int64_t row = pair / a.half;
    const int64_t column = pair - row * a.half;
    const int64_t plane = row / a.k_extent;
    const int64_t i = plane / a.j_extent;
    const auto at = [&](const StridedRows& rows) {
      return rows.offset(i, plane - i * a.j_extent, row - plane * a.k_extent) + column;
    };
    const T first = a.x.elements.load<T>(at(a.x));
    const T second = a.x.elements.load<T>(at(a.x) + a.half);
    const T cosine = a.cosines.elements.at<T>(at(a.cosines));
    const T sine = a.sign * a.sines.elements.at<T>(at(a.sines));
    a.out.elements.store(at(a.out), first * cosine - second * sine);
    a.out.elements.store(at(a.out) + a.half, second * cosine + first * sine);
  });
}

}  // namespace

void CudaKernels::rotate(const Tensor& x, const Tensor& cosines, const Tensor& sines,
                         bool backwards, const Tensor& out) const {
  const Shape& shape = out.shape();
  const RotateArguments a{StridedRows(x),   StridedRows(cosines), StridedRows(sines),
                          StridedRows(out), out.numel() / 2,      shape[1],
                          shape[2],         shape[3] / 2,         backwards ? -1.0F : 1.0F};
  with_float_type(x.dtype(),
                  [&]<class T>(T) { launch(rotate_kernel<T>, thread_each(a.pairs), a); });
}

}  // namespace tessera::detail::cuda
