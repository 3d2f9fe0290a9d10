#pragma once

#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera::detail {

/// Local values whose gradients take collectives. Ranks compute different things with such values,
/// and one may ignore a value that the others use. A result that is tied to them all brings every
/// rank's backward to each, with zeros if need be.
class Ties {
 public:
  /// Keeps the history of `x`, and none of its data.
  void add(const DTensor& x);
  /// The values of `x`, recorded as depending on all that was added too.
  DTensor tie(const DTensor& x) const;

 private:
  std::vector<DTensor> histories_;
};

}  // namespace tessera::detail
