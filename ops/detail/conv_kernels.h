#pragma once

// The three products between a convolution's x, [batch, groups, in, spatial...], its weights w,
// [groups, out, in, kernel...], and its y, [batch, groups, out, spatial...]. Each is made from the
// other two, a tile at a time, so that no padded copy of a shard is needed.

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// The dims before the spatial ones.
constexpr int kConvLeadingDims = 3;

struct ConvGeometry {
  /// The spatial extents of x, w and y.
  Shape x;
  Shape w;
  Shape y;
  Shape stride;
  Shape padding;
  Shape dilation;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("x", x);
    writer.for_rule("w", w);
    writer.for_rule("y", y);
    writer.for_rule("stride", stride);
    writer.for_rule("padding", padding);
    writer.for_rule("dilation", dilation);
  }
};

/// The operands are (x, w), (y, w) and (x, y). Factor i of each rule is spatial dim i.
Tensor conv_y(const Call& call, const ConvGeometry& geometry);
Tensor conv_x(const Call& call, const ConvGeometry& geometry);
Tensor conv_w(const Call& call, const ConvGeometry& geometry);

}  // namespace tessera::detail
