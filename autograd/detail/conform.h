#pragma once

#include "tessera/dtensor/detail/graph.h"

namespace tessera::detail {

/// A gradient that `op` gave for `value`, summed over the dims that were broadcast.
DTensor with_shape_of(std::string_view op, const Node::Result& value, const DTensor& grad);

/// Adds a contribution to `total`, which may be undefined.
void accumulate(DTensor& total, const DTensor& contribution);

/// The same where the user has put reductions off: a pending sum takes the other in as a term.
void accumulate_unreduced(DTensor& total, const DTensor& contribution);

/// `grad` on the mesh and with the cuts of `value`, and with its pending reduction if it
/// `keeps_pending`.
DTensor laid_out(const Node::Result& value, const DTensor& grad, bool keeps_pending = false);
/// Whether it lies so already, and will in any replay.
bool is_laid_out(const Node::Result& value, const DTensor& grad, bool keeps_pending);

}  // namespace tessera::detail
