#pragma once

// Fourier transforms of any length. A cut dim is made whole by moving its cut to another dim, and
// the result stays as the last such move leaves it.

#include "tessera/ops/arguments.h"

namespace tessera::fft {

/// Which direction divides by the number of points; with `ortho`, both divide by its root.
enum class Norm : uint8_t { backward, forward, ortho };

struct Options {
  /// The number of points along each of the dims, which are cut off or padded with zeros to that.
  Shape sizes = {};
  Norm norm = Norm::backward;
};

/// Along `dims`, or along all.
DTensor fftn(const DTensor& x, const Dims& dims = {}, const Options& options = {});
DTensor ifftn(const DTensor& x, const Dims& dims = {}, const Options& options = {});
/// Of a real `x`. The last of `dims` keeps only its n / 2 + 1 lowest frequencies.
DTensor rfftn(const DTensor& x, const Dims& dims = {}, const Options& options = {});
/// Its inverse. Without `sizes`, that dim gets an even number of points.
DTensor irfftn(const DTensor& x, const Dims& dims = {}, const Options& options = {});

inline DTensor fft(const DTensor& x, int dim = -1, const Options& options = {}) {
  return fftn(x, {dim}, options);
}
inline DTensor ifft(const DTensor& x, int dim = -1, const Options& options = {}) {
  return ifftn(x, {dim}, options);
}
inline DTensor rfft(const DTensor& x, int dim = -1, const Options& options = {}) {
  return rfftn(x, {dim}, options);
}
inline DTensor irfft(const DTensor& x, int dim = -1, const Options& options = {}) {
  return irfftn(x, {dim}, options);
}

/// The frequency at each index of a transform of `n` points that are `spacing` apart, replicated.
DTensor fftfreq(int64_t n, const DeviceMesh& mesh, double spacing = 1,
                const TensorOptions& options = {});
DTensor rfftfreq(int64_t n, const DeviceMesh& mesh, double spacing = 1,
                 const TensorOptions& options = {});

}  // namespace tessera::fft
