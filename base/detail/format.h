#pragma once

#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "tessera/base/error.h"

namespace tessera::detail {

template <class T>
decltype(auto) printable(const T& value) {
  if constexpr (requires { to_string(value); }) {
    return to_string(value);
  } else {
    return value;
  }
}

template <class... Args>
using FormatString = fmt::format_string<decltype(printable(std::declval<const Args&>()))...>;

/// `fmt::format` that also takes every type with a `to_string`.
template <class... Args>
std::string text(FormatString<Args...> pattern, const Args&... args) {
  return fmt::format(pattern, printable(args)...);
}

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(FormatString<Args...> pattern,
                                                 const Args&... args) {
  throw Error(fmt::format(pattern, printable(args)...));
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string joined;
  std::string_view before;
  for (const auto& item : items) {
    joined += text("{}{}", std::exchange(before, separator), item);
  }
  return joined;
}

}  // namespace tessera::detail
