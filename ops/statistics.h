#pragma once

// Over a cut dim all but `median` exchange a few numbers for each row. Half types work in float32.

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

struct NormalizeOptions {
  double p = 2;
  int dim = 1;
  double eps = 1e-12;
};
/// x over its p-norm along a dim, or over `eps` if that is greater.
DTensor normalize(const DTensor& x, const NormalizeOptions& options = {});

struct CosineSimilarityOptions {
  int dim = 1;
  /// Each of the two norms counts as at least this.
  double eps = 1e-8;
};
DTensor cosine_similarity(const DTensor& a, const DTensor& b,
                          const CosineSimilarityOptions& options = {});

/// The lower of two middle elements, or NaN if there is any. These sort the dim.
ValuesAndIndices median(const DTensor& x, int dim, const ReduceOptions& options = {});
/// Of all elements. Ties share the gradient equally.
DTensor median(const DTensor& x);

}  // namespace tessera
