#include "tessera/base/dtype.h"

#include "tessera/base/detail/names.h"

namespace tessera {

constexpr std::array<std::string_view, 8> kNames = {"bool",    "uint8",    "int32",   "int64",
                                                    "float16", "bfloat16", "float32", "float64"};

std::string_view to_string(DType dtype) { return kNames.at(static_cast<size_t>(dtype)); }

DType parse_dtype(std::string_view name) {
  return detail::parse_name<DType>("dtype", name, kNames);
}

}  // namespace tessera
