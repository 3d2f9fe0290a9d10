#pragma once

// Each rank makes only its own shard. Without placements, a tensor is replicated.

#include "tessera/ops/arguments.h"

namespace tessera {

DTensor full(const Shape& shape, Scalar value, const DeviceMesh& mesh,
             const Placements& placements = {}, const TensorOptions& options = {});
DTensor zeros(const Shape& shape, const DeviceMesh& mesh, const Placements& placements = {},
              const TensorOptions& options = {});
DTensor ones(const Shape& shape, const DeviceMesh& mesh, const Placements& placements = {},
             const TensorOptions& options = {});
/// start, start + step, ... up to but without `end`.
DTensor arange(Scalar start, Scalar end, Scalar step, const DeviceMesh& mesh,
               const Placements& placements = {}, const TensorOptions& options = {});
/// 0, 1, ..., end - 1
DTensor arange(int64_t end, const DeviceMesh& mesh, const Placements& placements = {},
               const TensorOptions& options = {});
/// `steps` evenly spaced values, of which the first is `start` and the last `end`.
DTensor linspace(double start, double end, int64_t steps, const DeviceMesh& mesh,
                 const Placements& placements = {}, const TensorOptions& options = {});
DTensor eye(int64_t rows, int64_t columns, const DeviceMesh& mesh,
            const Placements& placements = {}, const TensorOptions& options = {});

/// With the shape, the cuts and by default the dtype of `x`.
DTensor full_like(const DTensor& x, Scalar value, const TensorOptions& options = {});
DTensor zeros_like(const DTensor& x, const TensorOptions& options = {});
DTensor ones_like(const DTensor& x, const TensorOptions& options = {});
/// The indices of `dim`, as int64, cut like that dim. Positions made so follow the data's layout.
DTensor arange_like(const DTensor& x, int dim);

}  // namespace tessera
