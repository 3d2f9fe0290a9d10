#pragma once

// Over a cut dim these exchange two numbers for each row, and half types work in float32.

#include "tessera/ops/arguments.h"

namespace tessera {

DTensor softmax(const DTensor& x, int dim);
DTensor log_softmax(const DTensor& x, int dim);
DTensor logsumexp(const DTensor& x, const DimList& dims = {}, const ReduceOptions& options = {});

}  // namespace tessera
