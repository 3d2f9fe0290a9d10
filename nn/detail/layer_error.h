#pragma once

#include "tessera/base/error.h"

namespace tessera::detail {

/// An error that names its layer by path already, so the layers around it add nothing.
struct LayerError : Error {
  using Error::Error;
};

}  // namespace tessera::detail
