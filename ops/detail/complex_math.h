#pragma once

#include "tessera/ops/arguments.h"

namespace tessera::detail {

DTensor complex_where(const DTensor& condition, const DTensor& a, const DTensor& b, DType dtype);

}  // namespace tessera::detail
