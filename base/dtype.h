#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

namespace tessera {

/// Files store these numbers, so new dtypes go at the end. The order means nothing else.
enum class DType : uint8_t {
  boolean,
  uint8,
  int32,
  int64,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128
};

namespace detail {

/// Promotion never leads to an earlier kind.
enum class DTypeKind : uint8_t { boolean, integer, floating, complex };

struct DTypeTraits {
  DType dtype;
  std::string_view name;
  int64_t bytes;
  DTypeKind kind;
  bool is_signed;
  DType compute_type;
};

// Both tables have a row for each dtype, in the order of the enum.
// clang-format off
inline constexpr DTypeTraits kDTypeTraits[] = {
    {DType::boolean,  "bool",     1, DTypeKind::boolean,  false, DType::int64},
    {DType::uint8,    "uint8",    1, DTypeKind::integer,  false, DType::int64},
    {DType::int32,    "int32",    4, DTypeKind::integer,  true,  DType::int64},
    {DType::int64,    "int64",    8, DTypeKind::integer,  true,  DType::int64},
    {DType::float16,  "float16",  2, DTypeKind::floating, true,  DType::float32},
    {DType::bfloat16, "bfloat16", 2, DTypeKind::floating, true,  DType::float32},
    {DType::float32,  "float32",  4, DTypeKind::floating, true,  DType::float32},
    {DType::float64,  "float64",  8, DTypeKind::floating, true,  DType::float64},
    {DType::complex64,  "complex64",  8,  DTypeKind::complex, true, DType::complex64},
    {DType::complex128, "complex128", 16, DTypeKind::complex, true, DType::complex128},
};
inline constexpr int kDTypeCount = sizeof(kDTypeTraits) / sizeof(DTypeTraits);

namespace promotion {
inline constexpr DType b1 = DType::boolean, u1 = DType::uint8, i4 = DType::int32, i8 = DType::int64,
                       f2 = DType::float16, bf = DType::bfloat16, f4 = DType::float32,
                       f8 = DType::float64, c4 = DType::complex64, c8 = DType::complex128;
inline constexpr DType kTable[][kDTypeCount] = {
    {b1, u1, i4, i8, f2, bf, f4, f8, c4, c8},
    {u1, u1, i4, i8, f2, bf, f4, f8, c4, c8},
    {i4, i4, i4, i8, f2, bf, f4, f8, c4, c8},
    {i8, i8, i8, i8, f2, bf, f4, f8, c4, c8},
    {f2, f2, f2, f2, f2, f4, f4, f8, c4, c8},
    {bf, bf, bf, bf, f4, bf, f4, f8, c4, c8},
    {f4, f4, f4, f4, f4, f4, f4, f8, c4, c8},
    {f8, f8, f8, f8, f8, f8, f8, f8, c8, c8},
    {c4, c4, c4, c4, c4, c4, c4, c8, c4, c8},
    {c8, c8, c8, c8, c8, c8, c8, c8, c8, c8},
};
static_assert(std::extent_v<decltype(kTable)> == kDTypeCount);
}  // namespace promotion
// clang-format on

constexpr const DTypeTraits& traits_of(DType dtype) {
  return kDTypeTraits[static_cast<int>(dtype)];
}

/// Whether it is a floating type that computes in a wider one: float16 or bfloat16.
constexpr bool is_half(DType dtype) {
  return traits_of(dtype).kind == DTypeKind::floating && traits_of(dtype).compute_type != dtype;
}

}  // namespace detail

constexpr int64_t item_size(DType dtype) { return detail::traits_of(dtype).bytes; }

constexpr bool is_floating(DType dtype) {
  return detail::traits_of(dtype).kind == detail::DTypeKind::floating;
}

constexpr bool is_complex(DType dtype) {
  return detail::traits_of(dtype).kind == detail::DTypeKind::complex;
}

/// The type of the two parts of a complex number. Any other type is its own.
constexpr DType real_type(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::complex64 ? DType::float32 : DType::float64;
}

namespace detail {
/// Floating or complex: such a type rounds, has means, and has gradients.
constexpr bool is_inexact(DType dtype) { return is_floating(dtype) || is_complex(dtype); }
}  // namespace detail

/// The type of a result of `a` and `b`, as in PyTorch.
constexpr DType promote_types(DType a, DType b) {
  return detail::promotion::kTable[static_cast<int>(a)][static_cast<int>(b)];
}

/// The type in which arithmetic on `dtype` is carried out: int64, float32, float64 or a complex
/// one.
constexpr DType compute_type(DType dtype) { return detail::traits_of(dtype).compute_type; }

/// The dtype of a C++ type.
template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return DType::uint8;
  } else if constexpr (std::is_same_v<T, int32_t>) {
    return DType::int32;
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return DType::int64;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (requires(T z) { z.imag(); }) {
    // This spares every program the header <complex>.
    static_assert(std::is_floating_point_v<typename T::value_type> && sizeof(T) <= 16);
    return sizeof(T) == 8 ? DType::complex64 : DType::complex128;
  } else {
    static_assert(std::is_same_v<T, double>,
                  "use bool, uint8_t, int32_t, int64_t, float, double or std::complex");
    return DType::float64;
  }
}

/// "bool", "float32", ...
std::string_view to_string(DType dtype);
DType parse_dtype(std::string_view name);

}  // namespace tessera
