#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// The attributes of an op on a window of one dim.
struct Slicing {
  int dim;
  Window window;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dim", dim);
    writer.for_rule("start", window.start);
    writer.for_rule("count", window.count);
    writer.for_rule("step", window.step);
  }
};

/// The part of a shard, which holds the indices `held` of `dim`, that lies in `window`.
Selection window_selection(const Shape& shard, int dim, const Runs& held, const Window& window);

}  // namespace tessera::detail
