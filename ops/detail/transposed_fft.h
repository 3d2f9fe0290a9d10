#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// A complex transform along several dims. Each is cut off or padded to its `points`, transformed,
/// and cut off or padded to its extent in `kept`.
struct Transform {
  Dims dims;
  Shape points;
  Shape kept;
  bool inverse;
  double scale;

  void describe(AttributeWriter& writer) const {
    writer.for_kernel("dims", dims);
    writer.for_kernel("points", points);
    writer.for_kernel("kept", kept);
    writer.for_kernel("inverse", inverse);
    writer.for_kernel("scale", scale);
  }
};

/// Transforms the dims that are whole, moves cuts to those that are done, and so on. It records
/// nothing.
///
/// A grid that is cut along the dims (0, 1) takes two moves: dim 2 is transformed and takes the cut
/// of dim 1, which is transformed and takes the cut of dim 0. That leaves the cuts on (1, 2). The
/// inverse frees the lowest dim first, and so ends with the cuts on (0, 1) again.
DTensor transposed_fft(const DTensor& z, const Transform& transform);

}  // namespace tessera::detail
