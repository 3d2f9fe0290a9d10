#pragma once

// The encoder of T5. It knows positions only through a bias of the scores, which all blocks share.
// Its parameters have the names that transformers gives them.

#include "tessera/dtensor/distribute.h"

#include "examples/encoders/encoder.h"

namespace tessera::examples {

struct T5Config {
  explicit T5Config(const ConfigFile& file)
      : vocabulary(file.size("vocab_size")),
        layers(file.size("num_layers", {}, 1000)),
        width(file.size("d_model")),
        heads(file.size("num_heads")),
        depth(file.size("d_kv")),
        hidden(file.size("d_ff")),
        buckets(file.size("relative_attention_num_buckets", 32)),
        max_distance(file.size("relative_attention_max_distance", 128)),
        norm{.eps = file.positive("layer_norm_epsilon", 1e-6)} {
    file.choice("feed_forward_proj", {"relu"});
    if (buckets < 4 || max_distance <= buckets / 4) {
      file.refuse("relative_attention_num_buckets",
                  "it must be 4 or more, and below 4 times relative_attention_max_distance");
    }
  }

  /// For a key that stands `offset` after the query. Each direction has half of the buckets. Half
  /// of those are for one distance each, and the others grow geometrically up to `max_distance`.
  int64_t bucket_of(int64_t offset) const {
    const int64_t half = buckets / 2;
    const int64_t exact = half / 2;
    const int64_t distance = std::abs(offset);
    const int64_t first = offset > 0 ? half : 0;
    if (distance < exact) return first + distance;
    const auto octaves = [exact](int64_t x) {
      return std::log2(static_cast<double>(x) / static_cast<double>(exact));
    };
    const double beyond =
        octaves(distance) / octaves(max_distance) * static_cast<double>(half - exact);
    return first + std::min(exact + static_cast<int64_t>(beyond), half - 1);
  }

  int64_t vocabulary, layers, width, heads, depth, hidden, buckets, max_distance;
  NormOptions norm;
};

class T5Block : public nn::Module {
 public:
  explicit T5Block(const T5Config& config) : config_(config) {
    add("layer.0.layer_norm", attention_norm_);
    add("layer.0.SelfAttention.q", q_);
    add("layer.0.SelfAttention.k", k_);
    add("layer.0.SelfAttention.v", v_);
    add("layer.0.SelfAttention.o", o_);
    add("layer.1.layer_norm", mlp_norm_);
    add("layer.1.DenseReluDense.wi", up_);
    add("layer.1.DenseReluDense.wo", down_);
  }

  DTensor operator()(const DTensor& input, Attend attend, const AttentionOptions& options) const {
    const DTensor normed = attention_norm_(input);
    const auto heads = [&](const nn::Linear& layer) {
      return split_heads(layer(normed), config_.depth);
    };
    const DTensor x = input + o_(merge_heads(attend(heads(q_), heads(k_), heads(v_), options)));
    return x + down_(relu(up_(mlp_norm_(x))));
  }

 private:
  T5Config config_;
  nn::RMSNorm attention_norm_{config_.width, config_.norm};
  nn::Linear q_{config_.width, config_.heads* config_.depth, {.bias = false}};
  nn::Linear k_{config_.width, config_.heads* config_.depth, {.bias = false}};
  nn::Linear v_{config_.width, config_.heads* config_.depth, {.bias = false}};
  nn::Linear o_{config_.heads * config_.depth, config_.width, {.bias = false}};
  nn::RMSNorm mlp_norm_{config_.width, config_.norm};
  nn::Linear up_{config_.width, config_.hidden, {.bias = false}};
  nn::Linear down_{config_.hidden, config_.width, {.bias = false}};
};

class T5Encoder : public Encoder {
 public:
  explicit T5Encoder(const ConfigFile& file) : config_(file) {
    for (int64_t i = 0; i < config_.layers; ++i) blocks_.emplace_back(config_);
    add("shared", words_);
    add("encoder.block", blocks_);
    add(kBias, bias_of_bucket_);
    add("encoder.final_layer_norm", norm_);
  }

  DTensor operator()(const DTensor& tokens, const DTensor& is_token, Attend attend) const override {
    const AttentionOptions options{.key_mask = is_token, .scale = 1, .bias = position_bias(tokens)};
    DTensor x = words_(tokens);
    for (const T5Block& block : blocks_) x = block(x, attend, options);
    return norm_(x);
  }

  /// The heads need not divide: 8 go to three ranks as 3, 3 and 2, and so do those of the bias.
  nn::Plan tensor_parallel_plan() const override {
    const Split heads = Split::units(config_.depth);
    return {{"shared", nn::RowWise{}},
            {kBias, nn::ColumnWise{Split::units(1)}},
            {"encoder.block.*.layer.0.SelfAttention.q", nn::ColumnWise{heads}},
            {"encoder.block.*.layer.0.SelfAttention.k", nn::ColumnWise{heads}},
            {"encoder.block.*.layer.0.SelfAttention.v", nn::ColumnWise{heads}},
            {"encoder.block.*.layer.0.SelfAttention.o", nn::RowWise{heads}},
            {"encoder.block.*.layer.1.DenseReluDense.wi", nn::ColumnWise{}},
            {"encoder.block.*.layer.1.DenseReluDense.wo", nn::RowWise{}}};
  }

  std::vector<std::string> unused_weights() const override {
    return {"decoder.", "lm_head.", "encoder.embed_tokens."};
  }

 private:
  static constexpr char kBias[] = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias";

  /// [heads, queries, keys]. The queries' positions are cut like the tokens and the table by heads,
  /// so a rank makes only the rows that its attention reads.
  DTensor position_bias(const DTensor& tokens) const {
    const DeviceMesh& mesh = tokens.mesh();
    const int64_t length = tokens.size(1);
    std::vector<int64_t> buckets;
    for (int64_t offset = 1 - length; offset < length; ++offset) {
      buckets.push_back(config_.bucket_of(offset));
    }
    const DTensor by_offset = bias_of_bucket_(distribute_tensor(
        Tensor::from(buckets), mesh, Placements(mesh.ndim()), {.from_own_copy = true}));
    const DTensor offsets =
        arange(length, mesh) - unsqueeze(arange_like(tokens, 1) - (length - 1), 1);
    return unflatten(index_select(transpose(by_offset, 0, 1), 1, flatten(offsets)), 1,
                     {length, length});
  }

  T5Config config_;
  nn::Embedding words_{config_.vocabulary, config_.width};
  nn::Embedding bias_of_bucket_{config_.buckets, config_.heads};
  nn::ModuleList<T5Block> blocks_;
  nn::RMSNorm norm_{config_.width, config_.norm};
};

}  // namespace tessera::examples
