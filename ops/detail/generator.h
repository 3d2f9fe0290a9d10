#pragma once

#include "tessera/base/rank_context.h"
#include "tessera/dtensor/dtensor.h"
#include "tessera/mesh/device_mesh.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail {

/// Takes the generator's state for a draw on the mesh of `x`. It is a tensor so that a replay
/// passes its own on, but stays on the host and serves only the functions below.
DTensor next_draw(std::string_view op, const DTensor& x);

GeneratorState state_in(const Tensor& draw);
/// Where a dim 0 of this `extent` starts in the whole batch's, if the draw is for a micro-batch.
int64_t first_index_in_batch(const Tensor& draw, int64_t extent);

void refuse_in_draw_scope(std::string_view op);

/// The numbers of that `draw`, in the shape and with the cuts of `model`.
DTensor draw_with(const DTensor& draw, const Distribution& distribution, const DTensor& model,
                  DType dtype);

/// Refuses a draw for `x` if that is a rank's part of a larger tensor. Its global indices are not
/// known here, so all parts would get the same numbers.
void check_is_whole(std::string_view op, const DTensor& x);

/// The same for a draw of `shape` on `mesh`, if inside `local_map` that is a shard's shape.
void check_is_whole(std::string_view op, const Shape& shape, const DeviceMesh& mesh);

}  // namespace tessera::detail
