#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

namespace tessera {

enum class DType : uint8_t { boolean, uint8, int32, int64, float16, bfloat16, float32, float64 };

constexpr int64_t item_size(DType dtype) {
  constexpr int64_t kSizes[] = {1, 1, 4, 8, 2, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

constexpr bool is_floating(DType dtype) { return dtype >= DType::float16; }

/// The type of a result of `a` and `b`, as in PyTorch.
constexpr DType promote_types(DType a, DType b) {
  if (a != b && is_floating(a) && is_floating(b) && item_size(a) == item_size(b)) {
    return DType::float32;
  }
  return a > b ? a : b;
}

/// The type in which arithmetic on `dtype` is carried out: int64, float32 or float64.
constexpr DType compute_type(DType dtype) {
  if (!is_floating(dtype)) return DType::int64;
  return dtype == DType::float64 ? DType::float64 : DType::float32;
}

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
  } else {
    static_assert(std::is_same_v<T, double>,
                  "use bool, uint8_t, int32_t, int64_t, float or double");
    return DType::float64;
  }
}

/// "bool", "float32", ...
std::string_view to_string(DType dtype);
DType parse_dtype(std::string_view name);

}  // namespace tessera
