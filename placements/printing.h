#pragma once

// `<<` for the small values whose own headers give only a `to_string`.

#include <concepts>
#include <iosfwd>

#include "tessera/base/dtype.h"
#include "tessera/base/runs.h"
#include "tessera/placements/placement.h"
#include "tessera/tensor/device.h"

namespace tessera {
namespace detail {

template <class T, class... Types>
concept IsOneOf = (std::same_as<T, Types> || ...);

}  // namespace detail

/// It is a template in both arguments, so that any operator of a program's own wins, even one for
/// every `std::vector`.
template <class Traits,
          detail::IsOneOf<Shape, Dims, DType, Device, Placements, Split, Runs, ReduceOp> T>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out,
                                             const T& value) {
  return out << to_string(value);
}

}  // namespace tessera
