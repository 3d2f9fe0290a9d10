#pragma once

#include <iosfwd>
#include <string>

#include "tessera/nn/module.h"

namespace tessera::nn {

/// A table of the parts and parameters, with shapes, placements and the bytes that ranks hold of
/// them. It is local, and a parameter without a value yet counts as float32.
std::string module_summary(const Module& module);

template <class Traits>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out,
                                             const Module& module) {
  return out << module_summary(module);
}

}  // namespace tessera::nn
