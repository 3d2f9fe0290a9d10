#include <limits>

#include "tessera/tensor/cpu/copy_bytes.h"
#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/own_eigen.h"
#include "tessera/tensor/cpu/rows.h"

namespace tessera::detail::cpu {
namespace {

template <class Body>
void with_stored_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::boolean:
      return body(bool{});
    case DType::uint8:
      return body(uint8_t{});
    case DType::int32:
      return body(int32_t{});
    case DType::float16:
      return body(Eigen::half{});
    case DType::bfloat16:
      return body(Eigen::bfloat16{});
    default:
      return with_compute_type(dtype, body);
  }
}

template <class To, class From>
To cast(From value) {
  if constexpr (std::is_same_v<From, Bytes16>) {
    return value;
  } else if constexpr (std::is_class_v<From>) {
    return cast<To>(static_cast<float>(value));
  } else if constexpr (std::is_class_v<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                       !std::is_same_v<To, bool>) {
    // C++ leaves NaN and values out of range undefined. They get x86's answer on every processor.
    const bool fits = value > From(-0x1p63) && value < From(0x1p63);
    return static_cast<To>(fits ? static_cast<int64_t>(value)
                                : std::numeric_limits<int64_t>::min());
  } else {
    return static_cast<To>(value);
  }
}

template <class From, class To>
void convert_row(const From* from, int64_t from_stride, To* to, int64_t to_stride, int64_t count) {
  if (from_stride == 1 && to_stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = cast<To>(from[i]);
  } else if (from_stride == 0 && to_stride == 1) {
    std::fill_n(to, count, cast<To>(*from));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = cast<To>(from[i * from_stride]);
  }
}

}  // namespace

void convert(const std::byte* from, DType from_type, int64_t from_stride, std::byte* to,
             DType to_type, int64_t to_stride, int64_t count) {
  const auto run = [&]<class From, class To>(From, To) {
    convert_row(reinterpret_cast<const From*>(from), from_stride, reinterpret_cast<To*>(to),
                to_stride, count);
  };
  if (from_type == to_type) {
    // The C library writes long rows without first reading their place into the cache.
    if (from_stride == 1 && to_stride == 1 && count >= kBlock) {
      return copy_bytes(to, from, count * item_size(to_type));
    }
    return with_item_type(item_size(to_type), [&](auto item) { run(item, item); });
  }
  with_stored_type(from_type, [&](auto source) {
    with_stored_type(to_type, [&](auto target) { run(source, target); });
  });
}

void CpuKernels::copy(const Tensor& from, const Tensor& out) const {
  const Rows rows(std::array{&out, &from});
  rows.for_each(out.numel(), [&](const Rows::Pointers& at, int64_t count) {
    convert(at[1], from.dtype(), rows.stride(1), at[0], out.dtype(), rows.stride(0), count);
  });
}

void CpuKernels::fill(Scalar value, const Tensor& out) const {
  const double real = value.real();
  const int64_t integer = value.integer();
  const bool floating = is_floating(value.dtype());
  const void* from = floating ? static_cast<const void*>(&real) : &integer;
  parallel_for(out.numel(), 1, [&](int64_t begin, int64_t end) {
    convert(static_cast<const std::byte*>(from), floating ? DType::float64 : DType::int64, 0,
            output_bytes(out) + begin * item_size(out.dtype()), out.dtype(), 1, end - begin);
  });
}

}  // namespace tessera::detail::cpu
