#pragma once

// Over a cut dim these exchange a few numbers for each row, and half types work in float32.

#include "tessera/ops/arguments.h"

namespace tessera {

struct VarianceOptions {
  /// The sum of squares is divided by the count less this.
  double correction = 1;
  bool keepdim = false;
};
DTensor var(const DTensor& x, const DimList& dims = {}, const VarianceOptions& options = {});
/// PyTorch's `std`.
DTensor stddev(const DTensor& x, const DimList& dims = {}, const VarianceOptions& options = {});

struct VectorNormOptions {
  /// Also 0, which counts, and the infinities.
  double ord = 2;
  bool keepdim = false;
};
DTensor vector_norm(const DTensor& x, const DimList& dims = {},
                    const VectorNormOptions& options = {});

}  // namespace tessera
