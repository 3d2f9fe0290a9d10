#pragma once

#include "tessera/ops/arguments.h"

namespace tessera {

enum class Reduction : uint8_t { none, mean, sum };

struct CrossEntropyOptions {
  /// One for each class.
  DTensor weight = {};
  /// Targets of this value count for nothing, in the mean's denominator too.
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  Reduction reduction = Reduction::mean;
};
/// `logits` is [classes] or [batch, classes, ...], and `target` holds class indices in the same
/// shape without that dim. Where the classes are cut, three numbers for each row travel.
DTensor cross_entropy(const DTensor& logits, const DTensor& target,
                      const CrossEntropyOptions& options = {});

struct LossOptions {
  Reduction reduction = Reduction::mean;
};
DTensor mse_loss(const DTensor& a, const DTensor& b, const LossOptions& options = {});

struct BinaryCrossEntropyOptions {
  /// For each element, and for its positive term; both broadcast.
  DTensor weight = {};
  DTensor pos_weight = {};
  Reduction reduction = Reduction::mean;
};
DTensor binary_cross_entropy_with_logits(const DTensor& logits, const DTensor& target,
                                         const BinaryCrossEntropyOptions& options = {});

}  // namespace tessera
