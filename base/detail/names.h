#pragma once

#include <array>
#include <string_view>

#include "tessera/base/detail/format.h"

namespace tessera::detail {

/// The enumerator called `name`, given the names in the enum's order.
template <class Enum, size_t N>
Enum parse_name(std::string_view what, std::string_view name,
                const std::array<std::string_view, N>& names) {
  for (size_t i = 0; i < N; ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  fail("{}: \"{}\" is unknown; use one of {}", what, name, join(names));
}

}  // namespace tessera::detail
