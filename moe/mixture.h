#pragma once

#include <memory>
#include <optional>
#include <string>

#include "tessera/nn/layers.h"

namespace tessera::detail {
class LoadCounter;
}

namespace tessera::moe {

class RouterLog;

enum class Scoring : uint8_t { softmax, sigmoid };

/// What its parameters are called.
struct MixtureNames {
  std::string router = "gate.weight";
  std::string bias = "gate.e_score_correction_bias";
  std::string gate_up = "experts.gate_up_proj";
  std::string down = "experts.down_proj";
};

struct MixtureOptions {
  /// How many experts each token chooses.
  int64_t top_k = 2;
  Scoring scoring = Scoring::softmax;
  /// Whether the scores of a token's experts are divided by their sum. They are then multiplied by
  /// `scale`.
  bool normalize = true;
  double scale = 1;
  /// The hidden units of the experts that every token passes, all together, and whether a learnt
  /// gate multiplies their answer.
  int64_t shared_hidden = 0;
  bool shared_gate = false;
  /// Keeps a bias that is added to the scores only for choosing. `update_biases` moves it.
  bool balancing_bias = false;
  /// With it, an expert takes at most this many times its even share of each sequence, and drops
  /// the later tokens. All shapes are then fixed, so the host never waits.
  std::optional<double> capacity_factor = {};
  /// For all weights; by default uniform within 1 / sqrt(in).
  nn::Initializer initializer = {};
  MixtureNames names = {};
};

struct MixtureInputs {
  /// False for padding, with the shape of the tokens but for the width. Padding goes to no expert,
  /// counts in no loss or load, may hold NaN, and gets zeros.
  DTensor mask = {};
  /// Is told what the router did. It need not outlive the call, even under `recompute`.
  RouterLog* log = nullptr;
};

/// A mixture of SwiGLU experts, from [..., width] to the same shape. The router works in float32 or
/// wider. `nn::ExpertParallel` deals the experts out.
class Mixture : public nn::Layer {
 public:
  Mixture(int64_t width, int64_t hidden, int64_t experts, const MixtureOptions& options = {});
  ~Mixture() override;

  using nn::Layer::operator();
  DTensor operator()(const DTensor& x, const MixtureInputs& inputs) const;

  int64_t experts() const { return router.shape()[0]; }
  const MixtureOptions& options() const { return options_; }

  /// [experts, width], and [experts] or absent.
  const nn::Parameter router;
  const nn::Parameter bias;
  /// As `swiglu_experts` takes them.
  const nn::Parameter gate_up;
  const nn::Parameter down;

  /// The library's own.
  detail::LoadCounter& counter() const { return *counter_; }

 private:
  class Shared;

  DTensor forward(const DTensor& x) const override { return mix(x, {}); }
  DTensor mix(const DTensor& input, const MixtureInputs& inputs) const;
  void check_input(const DTensor& x, const DTensor& mask) const;

  MixtureOptions options_;
  std::unique_ptr<const Shared> shared_;
  std::shared_ptr<detail::LoadCounter> counter_;
};

}  // namespace tessera::moe
