#include "tessera/base/dtype.h"

#include "tessera/base/detail/names.h"

namespace tessera {

constexpr auto kNames = [] {
  std::array<std::string_view, detail::kDTypeCount> names;
  for (int i = 0; i < detail::kDTypeCount; ++i) names[i] = detail::kDTypeTraits[i].name;
  return names;
}();

std::string_view to_string(DType dtype) { return kNames.at(static_cast<size_t>(dtype)); }

DType parse_dtype(std::string_view name) {
  return detail::parse_name<DType>("dtype", name, kNames);
}

}  // namespace tessera
