#pragma once

#include <array>

#include "tessera/models/decoder.h"
#include "tessera/models/detail/family.h"
#include "tessera/models/detail/rotation.h"
#include "tessera/nn/layers.h"

namespace tessera::detail {

/// The deviation of a new model's weights.
constexpr double kInitialDeviation = 0.02;

std::unique_ptr<nn::Layer> make_norm(Family::Norm kind, int64_t width, double eps);

/// Attention and an MLP or a mixture of experts, with the parts that its family names.
class DecoderBlock : public nn::Module {
 public:
  /// `config` must outlive it.
  DecoderBlock(const models::DecoderConfig& config, int layer);

  DTensor operator()(const DTensor& all_tokens, const Rotation& rotate,
                     const models::DecoderInputs& inputs = {}) const;

  std::optional<int64_t> window() const {
    return config_.windows.empty() ? std::nullopt : config_.windows[layer_];
  }

 private:
  /// Null for a part that the family lacks.
  using Part = std::unique_ptr<nn::Layer>;

  Part add_norm(std::string_view name, int64_t width);
  Part add_projection(std::string_view name, int64_t in, int64_t out, bool bias);
  void add_mixture();

  /// The queries, keys and values, each [batch, heads, length, depth].
  std::array<DTensor, 3> project_heads(const DTensor& x) const;
  DTensor attend(const DTensor& input, const Rotation& rotate,
                 const models::DecoderInputs& inputs) const;
  DTensor feed_forward(const DTensor& input, const moe::MixtureInputs& routing) const;
  DTensor mlp(const DTensor& x) const;
  /// What a branch's `output` adds to the residual stream.
  DTensor end_branch(const Part& norm, const DTensor& output) const;

  const models::DecoderConfig& config_;
  const Family& family_;
  int layer_;
  Part attention_norm_, q_, k_, v_, qkv_, q_norm_, k_norm_, o_, attention_output_norm_;
  Part mlp_norm_, gate_, up_, gate_up_, down_, mlp_output_norm_;
  std::unique_ptr<const moe::Mixture> mixture_;
  nn::Dropout dropout_;
};

}  // namespace tessera::detail
