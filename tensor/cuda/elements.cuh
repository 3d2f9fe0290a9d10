#pragma once

// Kernels are compiled for the three compute types. The dtype in memory is a run-time value: all
// threads take the same branch, which costs little beside the access itself.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "tessera/tensor/cuda/launch.cuh"

namespace tessera::detail::cuda {

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

/// As on the CPU, NaN and floats out of range become the lowest int64.
template <class T>
__device__ int64_t to_integer(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    if (!(value > T(-0x1p63) && value < T(0x1p63))) return INT64_MIN;
  }
  return static_cast<int64_t>(value);
}

/// From any type in which elements are stored.
template <class T, class From>
__device__ T converted(From value) {
  if constexpr (!std::is_arithmetic_v<From>) {
    return converted<T>(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<T>) {
    return to_integer(value);
  } else {
    return static_cast<T>(value);
  }
}

/// Neighbours that move together, up to 16 bytes in each instruction.
template <class T, int width>
struct alignas(std::min<size_t>(sizeof(T) * width, 16)) Pack {
  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }

  T values[width];
};

/// Elements of any dtype on the GPU.
struct Elements {
  Elements() = default;
  Elements(const std::byte* first, DType type) : data(const_cast<std::byte*>(first)), dtype(type) {}
  explicit Elements(const Tensor& x) : Elements(on_gpu(x), x.dtype()) {}

  template <class Stored>
  __device__ Stored& at(int64_t i) const {
    return reinterpret_cast<Stored*>(data)[i];
  }

  /// Calls `body` with a pointer of the right type, for a floating dtype.
  template <class Body>
  __device__ __forceinline__ void as_floats(const Body& body) const {
    if (dtype == DType::bfloat16) return body(&at<__nv_bfloat16>(0));
    if (dtype == DType::float16) return body(&at<__half>(0));
    dtype == DType::float32 ? body(&at<float>(0)) : body(&at<double>(0));
  }

  /// The same for any dtype.
  template <class Body>
  __device__ __forceinline__ void as_stored(const Body& body) const {
    if (dtype == DType::int64) return body(&at<int64_t>(0));
    if (dtype == DType::int32) return body(&at<int32_t>(0));
    dtype == DType::boolean || dtype == DType::uint8 ? body(&at<uint8_t>(0)) : as_floats(body);
  }

  template <class T>
  __device__ T load(int64_t i) const {
    T value;
    as_stored([&](const auto* stored) { value = converted<T>(stored[i]); });
    return value;
  }

  /// This and the next are shorter than `load` and `store`, for a floating dtype.
  template <class T>
  __device__ T load_float(int64_t i) const {
    T value;
    as_floats([&](const auto* stored) { value = converted<T>(stored[i]); });
    return value;
  }

  template <class T>
  __device__ void store_float(int64_t i, T value) const {
    if (dtype == DType::float32) {
      at<float>(i) = static_cast<float>(value);
    } else if (dtype == DType::bfloat16) {
      at<__nv_bfloat16>(i) = __float2bfloat16(static_cast<float>(value));
    } else if (dtype == DType::float16) {
      at<__half>(i) = __float2half(static_cast<float>(value));
    } else {
      at<double>(i) = static_cast<double>(value);
    }
  }

  template <class T>
  __device__ void store(int64_t i, T value) const {
    if (dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16 ||
        dtype == DType::float64) {
      store_float(i, value);
    } else if (dtype == DType::int64) {
      at<int64_t>(i) = to_integer(value);
    } else if (dtype == DType::int32) {
      at<int32_t>(i) = static_cast<int32_t>(to_integer(value));
    } else {
      at<uint8_t>(i) =
          static_cast<uint8_t>(dtype == DType::boolean ? value != 0 : to_integer(value));
    }
  }

  std::byte* data = nullptr;
  DType dtype = DType::float32;
};

/// For the few kernels that are worth an instance for each floating dtype: calls
/// `body.template operator()<Stored, T>()` with that type and its compute type.
template <class Body>
void with_stored_float(DType dtype, const Body& body) {
  if (dtype == DType::bfloat16) return body.template operator()<__nv_bfloat16, float>();
  if (dtype == DType::float16) return body.template operator()<__half, float>();
  if (dtype == DType::float32) return body.template operator()<float, float>();
  body.template operator()<double, double>();
}

}  // namespace tessera::detail::cuda
