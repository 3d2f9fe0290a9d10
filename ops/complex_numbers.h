#pragma once

// Complex tensors, and their parts. The gradient of a real loss by z is d/d(real z) + i d/d(imag
// z), as in PyTorch.

#include "tessera/ops/arguments.h"

namespace tessera {

/// The parts broadcast, and one may be a number: `make_complex(0, k)` is i times k.
DTensor make_complex(const TensorOrScalar& real_part, const TensorOrScalar& imaginary_part);
/// magnitude * exp(i * phase)
DTensor polar(const TensorOrScalar& magnitude, const DTensor& phase);

/// These take real tensors too.
DTensor real(const DTensor& z);
DTensor imag(const DTensor& z);
DTensor conj(const DTensor& z);
DTensor angle(const DTensor& z);

/// The two parts along one more dim, and the reverse.
DTensor view_as_real(const DTensor& z);
DTensor view_as_complex(const DTensor& pairs);

}  // namespace tessera
