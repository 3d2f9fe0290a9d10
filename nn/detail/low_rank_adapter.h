#pragma once

#include "tessera/nn/layers.h"

namespace tessera::detail {

/// The LoRA of one `Linear`.
struct LowRankAdapter {
  /// Null if the module is no `Linear`, or has none.
  static const LowRankAdapter* of(const nn::Module& module);
  /// The layer lists the adapter's parameters as its own.
  void attach_to(const nn::Linear& layer) const;
  static void remove_from(const nn::Linear& layer);

  /// `y` with the adapter's output for `x`.
  DTensor added_to(const DTensor& y, const DTensor& x, bool is_training) const;
  int64_t rank() const { return a.shape()[0]; }
  double scale() const { return alpha / static_cast<double>(rank()); }

  nn::Parameter a;
  nn::Parameter b;
  double alpha;
  double dropout;
};

}  // namespace tessera::detail
