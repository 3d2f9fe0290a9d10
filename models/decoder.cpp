#include "tessera/models/decoder.h"

#include <cmath>

#include "tessera/autograd/recompute.h"
#include "tessera/base/detail/format.h"
#include "tessera/mesh/detail/stage_mesh.h"
#include "tessera/models/detail/decoder_block.h"
#include "tessera/ops/ops.h"

namespace tessera::models {
namespace {

using detail::fail;
using detail::Family;
using detail::Rotation;

void check_experts(const DecoderConfig& c, const Family& family) {
  const ExpertsConfig& experts = c.experts;
  for (int64_t layer = 0; layer < c.layers; ++layer) {
    if (experts.is_in_layer(layer) && family.block.mixture.empty())
      fail("Decoder: a {} has no experts; use a model_type such as mixtral", c.model_type);
    if (!experts.is_in_layer(layer) && family.block.down.empty()) {
      fail("Decoder: a {} has experts in every layer, but layer {} has none; set experts.count",
           c.model_type, layer);
    }
  }
  if (experts.count > 0 && c.activation != Activation::silu)
    fail("Decoder: experts are gated by silu; leave the activation as it is");
  if (!std::isfinite(experts.balance_loss + experts.z_loss) || experts.balance_loss < 0 ||
      experts.z_loss < 0) {
    fail("Decoder: balance_loss {} and z_loss {} must be finite and 0 or more",
         experts.balance_loss, experts.z_loss);
  }
}

DecoderConfig checked(DecoderConfig c) {
  const Family& family = detail::family_of(c.model_type);
  if (std::min({c.vocabulary, c.layers, c.width, c.hidden, c.heads, c.kv_heads, c.depth,
                c.context}) < 1) {
    fail("Decoder: it has {}, a vocabulary of {} and a context of {}; each size must be 1 or more",
         to_string(c), c.vocabulary, c.context);
  }
  if (c.heads % c.kv_heads != 0 || (family.qkv_by_head && c.heads != c.kv_heads)) {
    fail("Decoder: a {} cannot have {} heads with {} key heads; make the first {} the second",
         c.model_type, c.heads, c.kv_heads, family.qkv_by_head ? "equal" : "a multiple of");
  }
  for (const Rope& rope : {c.rope, c.window_rope.value_or(c.rope)}) {
    const int64_t dims = rope.dims.value_or(c.depth);
    if (family.positions.empty() && (dims < 2 || dims % 2 != 0 || dims > c.depth)) {
      fail(
          "Decoder: rotary positions turn pairs, and would turn {} dims of a head of {}; give an "
          "even number",
          dims, c.depth);
    }
  }
  check_experts(c, family);
  if (c.recompute_every < 1)
    fail("Decoder: recompute_every is {}; give 1 or more", c.recompute_every);
  if (!c.windows.empty() && std::ssize(c.windows) != c.layers) {
    fail("Decoder: there are {} windows for {} layers; give one for each, or none",
         c.windows.size(), c.layers);
  }
  return c;
}

}  // namespace

struct Decoder::Parts {
  explicit Parts(const DecoderConfig& config)
      : family(detail::family_of(config.model_type)),
        embedding(config.vocabulary, config.width,
                  {.initializer = nn::normal(detail::kInitialDeviation),
                   .padding_idx = config.padding_token}),
        norm(detail::make_norm(family.norm, config.width, config.eps)),
        head(config.width, config.vocabulary,
             {.bias = false,
              .initializer = nn::normal(detail::kInitialDeviation),
              .tied_weight = config.tied ? embedding.weight : nn::Parameter()}) {
    if (!family.positions.empty()) {
      positions.emplace(config.context, config.width,
                        nn::EmbeddingOptions{.initializer = nn::normal(detail::kInitialDeviation)});
    }
    for (int layer = 0; layer < config.layers; ++layer) blocks.emplace_back(config, layer);
  }

  /// The tokens' rows. If the table is stored in a half type, they and so all later activations are
  /// float32 on the CPU: decoding is bound by reading the weights, and loses nothing by it. A GPU's
  /// tensor cores need halves on both sides.
  DTensor embed(const DTensor& tokens) const {
    const DTensor rows = embedding(tokens);
    if (embedding.weight.is_quantized()) return rows;
    const DType stored = embedding.weight.stored().dtype();
    return stored != compute_type(stored) && rows.device() != Device::cuda
               ? to(rows, DType::float32)
               : rows;
  }

  const Family& family;
  nn::Embedding embedding;
  std::optional<nn::Embedding> positions;
  nn::ModuleList<detail::DecoderBlock> blocks;
  std::unique_ptr<nn::Layer> norm;
  nn::Linear head;
};

Decoder::Decoder(DecoderConfig config)
    : config_(checked(std::move(config))), parts_(std::make_unique<const Parts>(config_)) {
  const Family& names = parts_->family;
  add(std::string(names.embedding), parts_->embedding);
  if (parts_->positions) add(std::string(names.positions), *parts_->positions);
  add(std::string(names.blocks), parts_->blocks);
  add(std::string(names.final_norm), *parts_->norm);
  add(std::string(names.head), parts_->head);
}

Decoder::~Decoder() = default;

const DeviceMesh& Decoder::mesh() const {
  const nn::Parameter& weight = parts_->embedding.weight;
  return weight.placements().empty() ? weight.mesh() : detail::whole_mesh_of(weight.mesh());
}

const detail::DecoderBlock& Decoder::block(int layer) const { return parts_->blocks[layer]; }

DTensor Decoder::features(const DTensor& tokens, const DecoderInputs& inputs) const {
  if (tokens.ndim() != 2)
    fail("Decoder: the tokens have the shape {}; they must be [batch, length]", tokens.shape());
  KvCache* cache = inputs.cache;
  const DTensor positions = inputs.positions.defined()
                                ? inputs.positions
                                : arange_like(tokens, 1) + (cache ? cache->length : 0);
  const Rotation rotation =
      parts_->positions ? Rotation() : Rotation(config_.rope, config_.depth, positions);
  const Rotation in_windows =
      config_.window_rope ? Rotation(*config_.window_rope, config_.depth, positions) : rotation;

  DTensor x = parts_->embed(tokens);
  if (parts_->family.scales_embeddings) x = x * std::sqrt(static_cast<double>(config_.width));
  if (config_.embedding_scale != 1) x = x * config_.embedding_scale;
  if (parts_->positions) x = x + (*parts_->positions)(positions);
  for (int layer = 0; layer < config_.layers; ++layer) {
    const detail::DecoderBlock& block = parts_->blocks[layer];
    const auto run = [&block, rotate = block.window() ? in_windows : rotation, inputs](
                         const std::vector<DTensor>& in) { return block(in[0], rotate, inputs); };
    const bool recomputes =
        config_.recompute && layer % config_.recompute_every == 0 && cache == nullptr;
    x = recomputes ? recompute(run, {x}, {config_.recompute_cheap_ops_only}) : run({x});
  }
  if (cache != nullptr) cache->length += tokens.size(1);
  return (*parts_->norm)(inputs.last_token_only && x.size(1) > 1 ? narrow(x, 1, -1, 1) : x);
}

DTensor Decoder::logits(const DTensor& features) const {
  DTensor plain = parts_->head(features);
  if (config_.logit_scale != 1) plain = plain * config_.logit_scale;
  const std::optional<double> cap = config_.logit_softcap;
  return cap ? tanh(plain / *cap) * *cap : plain;
}

}  // namespace tessera::models
