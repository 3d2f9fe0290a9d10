#pragma once

#include <optional>

#include "tessera/ops/arguments.h"

namespace tessera {

/// `batchmean` is the sum over the extent of dim 0, and only `kl_div` takes it.
enum class Reduction : uint8_t { none, mean, sum, batchmean };

struct CrossEntropyOptions {
  /// One for each class.
  DTensor weight = {};
  /// Targets of this value count for nothing, in the mean's denominator too.
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  Reduction reduction = Reduction::mean;
  /// The dim of the classes. By default it is 1, as in PyTorch; -1 suits [batch, length, classes].
  std::optional<int> dim = {};
};
/// `logits` is [classes] or [batch, classes, ...], and `target` holds class indices in the same
/// shape without that dim. Where the classes are cut, three numbers for each row travel.
/// A floating `target` in the shape of the logits holds the probability of each class.
DTensor cross_entropy(const DTensor& logits, const DTensor& target,
                      const CrossEntropyOptions& options = {});

struct NllLossOptions {
  /// As for `cross_entropy`.
  DTensor weight = {};
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
};
/// `cross_entropy` with class indices, for an input that has been through `log_softmax`.
DTensor nll_loss(const DTensor& log_probabilities, const DTensor& target,
                 const NllLossOptions& options = {});

struct KlDivOptions {
  Reduction reduction = Reduction::mean;
  /// The target holds logarithms too.
  bool log_target = false;
};
/// target * (log(target) - log_probabilities), which is zero where the target is.
DTensor kl_div(const DTensor& log_probabilities, const DTensor& target,
               const KlDivOptions& options = {});

struct LossOptions {
  Reduction reduction = Reduction::mean;
};
DTensor mse_loss(const DTensor& a, const DTensor& b, const LossOptions& options = {});
DTensor l1_loss(const DTensor& a, const DTensor& b, const LossOptions& options = {});

struct HuberLossOptions {
  Reduction reduction = Reduction::mean;
  /// The loss is half the squared difference up to this, and goes on straight from there.
  double delta = 1;
};
DTensor huber_loss(const DTensor& a, const DTensor& b, const HuberLossOptions& options = {});

struct BinaryCrossEntropyOptions {
  /// For each element, and for its positive term; both broadcast.
  DTensor weight = {};
  DTensor pos_weight = {};
  Reduction reduction = Reduction::mean;
};
DTensor binary_cross_entropy_with_logits(const DTensor& logits, const DTensor& target,
                                         const BinaryCrossEntropyOptions& options = {});

}  // namespace tessera
