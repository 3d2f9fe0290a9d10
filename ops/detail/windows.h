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

/// Python's start:end:step in a dim of `extent`.
Window window_of_slice(std::string_view op, int64_t extent, std::optional<int64_t> start,
                       std::optional<int64_t> end, int64_t step);
DTensor take_window(const DTensor& x, int dim, const Window& window);

/// The part of a shard, which holds the indices `held` of `dim`, that lies in `window`.
Selection window_selection(const Shape& shard, int dim, const Runs& held, const Window& window);

/// `write_slice_` for any window with a step of 1 or more, which `values` must fit.
void write_window(std::string_view op, DTensor& x, const Slicing& slicing, const DTensor& values);

/// An operand of an in-place `op`, on the mesh of its target.
DTensor brought_to_target(std::string_view op, const DTensor& target, const DTensor& source);

}  // namespace tessera::detail
