#pragma once

// How evenly routers use their experts, and the two ways to even that out: a loss, and a bias.
// Everything here is of all ranks' tokens together, without padding.

#include <functional>
#include <vector>

#include "tessera/moe/mixture.h"

namespace tessera::moe {

struct LayerLoad {
  const Mixture* layer;
  /// How often each expert was chosen, dropped tokens included: int64, replicated on the whole
  /// mesh.
  DTensor picks;
  /// False if the layer had not run on this rank since its load was last taken.
  bool was_counted = true;
};
using Loads = std::vector<LayerLoad>;

/// For each `Mixture` in `model`, its load in training since the last call. All ranks call it.
Loads take_loads(const nn::Module& model);

/// The loads of what `forward` does, in training or not. It runs without gradients, draws the
/// random numbers that come next without using them up, and adds nothing to what `take_loads`
/// gives.
Loads count_loads(const nn::Module& model, const std::function<void()>& forward);

/// The most that any expert was chosen, over the mean of its layer: 1 for an even load, and for
/// none. The host waits for it.
double imbalance(const Loads& loads);

/// Moves the bias of each layer that has one by `rate`: up for the experts that were chosen less
/// than the mean, and down for those that were chosen more. Call it after backward.
void update_biases(const Loads& loads, double rate = 1e-3);

struct BalanceOptions {
  /// Takes the experts of one number in all layers for one, as transformers does. The layers must
  /// then have equally many. Otherwise each layer is balanced by itself.
  bool pools_layers = false;
};

/// Hears what the routers did in one forward pass, and gives their losses.
class RouterLog {
 public:
  RouterLog() = default;
  /// For a micro-batch of a batch that has these loads. Its losses are then its terms of the
  /// batch's.
  explicit RouterLog(Loads of_whole_batch) : whole_(std::move(of_whole_batch)) {}

  /// The number of experts, times the sum over them of their picks per token times their mean
  /// probability; the mean of that over the layers. An even load gives `top_k`.
  DTensor balance_loss(const BalanceOptions& options = {}) const;
  /// The mean square of the logsumexp of a token's logits, over all tokens and layers.
  DTensor z_loss() const;

  // The rest is the library's own, and no promise is made of it.

  /// Sums over the tokens.
  struct Entry {
    const Mixture* layer;
    DTensor picks;
    DTensor probabilities;
    DTensor squared_sizes;
  };
  void add(const Entry& entry);

 private:
  /// For each entry: the picks in the whole batch, and its number of tokens, both as floats.
  std::vector<std::pair<DTensor, DTensor>> totals(std::string_view op) const;

  Loads whole_;
  std::vector<Entry> entries_;
  mutable bool was_read_ = false;
};

}  // namespace tessera::moe
