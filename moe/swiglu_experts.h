#pragma once

#include "tessera/dtensor/dtensor.h"

namespace tessera::moe {

/// For each token of `x`, [..., width], the sum of its `chosen` experts' answers times their
/// `weights`. Those two are [..., k], and the choice -1 adds nothing. Expert e answers with
/// down[e] (silu(gate) * up), where gate_up[e] x is the gate and then the up projection. So
/// `gate_up` is [experts, 2 * hidden, width], and `down` [experts, width, hidden].
///
/// The experts stay where they are. No token is dropped or padded, and each travels at most once to
/// a rank. The host waits once, for the choices. It is one op, whose plan does not depend on them.
DTensor swiglu_experts(const DTensor& x, const DTensor& chosen, const DTensor& weights,
                       const DTensor& gate_up, const DTensor& down);

}  // namespace tessera::moe
