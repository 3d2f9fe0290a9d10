#pragma once

#include <stdexcept>

namespace tessera {

/// What Tessera throws. The message starts with the op or file and shows the offending values.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tessera
