#include "tessera/models/detail/decoder_block.h"

#include "tessera/context_parallel/attention.h"
#include "tessera/ops/ops.h"

namespace tessera::detail {
namespace {

using models::Activation;

/// An RMS norm that multiplies by one more than its weight.
class NormFromOne : public nn::Layer {
 public:
  NormFromOne(int64_t width, double eps) : weight_({width}, nn::constant(0)), eps_(eps) {
    add("weight", weight_);
  }

 private:
  // In a half type, adding one would round most of a small weight away.
  DTensor forward(const DTensor& x) const override {
    const DTensor weight = weight_.value();
    return to(rms_norm(x, to(weight, compute_type(weight.dtype())) + 1, {.eps = eps_}), x.dtype());
  }

  nn::Parameter weight_;
  double eps_;
};

/// [batch, length, heads * depth] to [batch, heads, length, depth].
DTensor split_heads(const DTensor& x, int64_t depth) {
  return transpose(unflatten(x, 2, {x.size(2) / depth, depth}), 1, 2);
}

DTensor activate(Activation kind, const DTensor& x) {
  if (kind == Activation::silu) return silu(x);
  return kind == Activation::relu ? relu(x)
                                  : gelu(x, {.approximate = kind == Activation::gelu_tanh});
}

DTensor through(const std::unique_ptr<nn::Layer>& part, const DTensor& x) {
  return part ? (*part)(x) : x;
}

}  // namespace

std::unique_ptr<nn::Layer> make_norm(Family::Norm kind, int64_t width, double eps) {
  if (kind == Family::Norm::rms_from_one) return std::make_unique<NormFromOne>(width, eps);
  if (kind == Family::Norm::rms) return std::make_unique<nn::RMSNorm>(width, NormOptions{eps});
  return std::make_unique<nn::LayerNorm>(width, NormOptions{eps});
}

// A new model's weights are drawn in the order of adding, so that order must not change.
DecoderBlock::DecoderBlock(const models::DecoderConfig& config, int layer)
    : config_(config),
      family_(family_of(config.model_type)),
      layer_(layer),
      dropout_(config.dropout) {
  const BlockNames& names = family_.block;
  const int64_t width = config.width;
  const int64_t queries = config.heads * config.depth;
  const int64_t keys = config.kv_heads * config.depth;
  attention_norm_ = add_norm(names.attention_norm, width);
  q_ = add_projection(names.q, width, queries, config.attention_bias);
  k_ = add_projection(names.k, width, keys, config.attention_bias);
  v_ = add_projection(names.v, width, keys, config.attention_bias);
  qkv_ = add_projection(names.qkv, width, queries + 2 * keys, config.attention_bias);
  q_norm_ = add_norm(names.q_norm, config.depth);
  k_norm_ = add_norm(names.k_norm, config.depth);
  o_ = add_projection(names.o, queries, width, config.attention_bias && family_.output_takes_bias);
  attention_output_norm_ = add_norm(names.attention_output_norm, width);
  mlp_norm_ = add_norm(names.mlp_norm, width);
  if (config.experts.is_in_layer(layer)) {
    add_mixture();
  } else {
    gate_ = add_projection(names.gate, width, config.hidden, config.mlp_bias);
    up_ = add_projection(names.up, width, config.hidden, config.mlp_bias);
    gate_up_ = add_projection(names.gate_up, width, 2 * config.hidden, config.mlp_bias);
    down_ = add_projection(names.down, config.hidden, width, config.mlp_bias);
  }
  mlp_output_norm_ = add_norm(names.mlp_output_norm, width);
  add("dropout", dropout_);
}

DecoderBlock::Part DecoderBlock::add_norm(std::string_view name, int64_t width) {
  if (name.empty()) return nullptr;
  Part norm = make_norm(family_.norm, width, config_.eps);
  add(std::string(name), *norm);
  return norm;
}

DecoderBlock::Part DecoderBlock::add_projection(std::string_view name, int64_t in, int64_t out,
                                                bool bias) {
  if (name.empty()) return nullptr;
  Part projection =
      std::make_unique<nn::Linear>(in, out,
                                   nn::LinearOptions{.bias = bias,
                                                     .transposed = family_.transposed,
                                                     .initializer = nn::normal(kInitialDeviation)});
  add(std::string(name), *projection);
  return projection;
}

void DecoderBlock::add_mixture() {
  const models::ExpertsConfig& experts = config_.experts;
  const ExpertNames& names = family_.experts;
  mixture_ = std::make_unique<const moe::Mixture>(
      config_.width, experts.hidden, experts.count,
      moe::MixtureOptions{.top_k = experts.top_k,
                          .normalize = experts.normalize,
                          .shared_hidden = experts.shared_hidden,
                          .shared_gate = experts.shared_hidden > 0,
                          .initializer = nn::normal(kInitialDeviation),
                          .names = {.router = std::string(names.router),
                                    .gate_up = std::string(names.gate_up),
                                    .down = std::string(names.down)}});
  add(std::string(family_.block.mixture), *mixture_);
}

std::array<DTensor, 3> DecoderBlock::project_heads(const DTensor& x) const {
  const int64_t depth = config_.depth;
  if (!qkv_)
    return {split_heads((*q_)(x), depth), split_heads((*k_)(x), depth),
            split_heads((*v_)(x), depth)};
  if (family_.qkv_by_head) {
    const std::vector<DTensor> parts = chunk(split_heads((*qkv_)(x), 3 * depth), 3, -1);
    return {parts[0], parts[1], parts[2]};
  }
  const int64_t keys = config_.kv_heads * depth;
  const std::vector<DTensor> parts = split((*qkv_)(x), {config_.heads * depth, keys, keys}, -1);
  return {split_heads(parts[0], depth), split_heads(parts[1], depth), split_heads(parts[2], depth)};
}

DTensor DecoderBlock::attend(const DTensor& input, const Rotation& rotate,
                             const models::DecoderInputs& inputs) const {
  auto [q, k, v] = project_heads((*attention_norm_)(input));
  q = rotate(through(q_norm_, q));
  k = rotate(through(k_norm_, k));
  if (inputs.cache != nullptr) std::tie(k, v) = inputs.cache->extend(layer_, k, v);
  AttentionOptions options{.causal = true, .window = window()};
  options.scale = config_.attention_scale;
  options.documents = inputs.documents;
  options.key_mask = inputs.key_mask;
  options.dropout = dropout_.probability();
  options.softcap = config_.attention_softcap;
  const DTensor merged = flatten(transpose(attention(q, k, v, options), 1, 2), 2);
  return end_branch(attention_output_norm_, (*o_)(merged));
}

DTensor DecoderBlock::end_branch(const Part& norm, const DTensor& output) const {
  const DTensor y = dropout_(through(norm, output));
  return config_.residual_scale == 1 ? y : y * config_.residual_scale;
}

DTensor DecoderBlock::feed_forward(const DTensor& input, const moe::MixtureInputs& routing) const {
  const DTensor x = (*mlp_norm_)(input);
  return end_branch(mlp_output_norm_, mixture_ ? (*mixture_)(x, routing) : mlp(x));
}

DTensor DecoderBlock::mlp(const DTensor& x) const {
  std::vector<DTensor> parts = gate_up_ ? chunk((*gate_up_)(x), 2, -1) : std::vector<DTensor>();
  if (gate_) parts.push_back((*gate_)(x));
  if (up_) parts.push_back((*up_)(x));
  const Activation kind = config_.activation;
  const DTensor hidden = parts.size() == 1          ? activate(kind, parts[0])
                         : kind == Activation::silu ? swiglu(parts[0], parts[1])
                                                    : activate(kind, parts[0]) * parts[1];
  return (*down_)(hidden);
}

DTensor DecoderBlock::operator()(const DTensor& all_tokens, const Rotation& rotate,
                                 const models::DecoderInputs& inputs) const {
  const nn::ModuleScope scope(*this);
  DTensor input = all_tokens;
  DTensor attended = attend(input, rotate, inputs);
  // A router counts and ranks all tokens, so it must see them all.
  if (inputs.last_token_only && layer_ + 1 == config_.layers && !mixture_ && input.size(1) > 1) {
    input = narrow(input, 1, -1, 1);
    attended = narrow(attended, 1, -1, 1);
  }
  // Added to each other first, the two pending sums share one reduction.
  if (config_.parallel_residual) return input + (attended + feed_forward(input, inputs.routing));
  const DTensor x = input + attended;
  return x + feed_forward(x, inputs.routing);
}

}  // namespace tessera::detail
