#pragma once

#include "tessera/dtensor/dtensor.h"
#include "tessera/models/config.h"

namespace tessera::detail {

/// The cosines and sines by which queries and keys are turned.
class Rotation {
 public:
  /// One that turns nothing.
  Rotation() = default;
  /// The positions are [length] or [batch, length].
  Rotation(const models::Rope& rope, int64_t depth, const DTensor& positions);

  /// Of [batch, heads, length, depth].
  DTensor operator()(const DTensor& x) const;

 private:
  DTensor cosines_;
  DTensor sines_;
};

}  // namespace tessera::detail
