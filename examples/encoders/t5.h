#pragma once

// The encoder of T5. It knows positions only through a bias of the scores, which all blocks share.
// Its parameters have the names that transformers gives them.

#include "tessera/dtensor/distribute.h"

#include "examples/encoders/t5_block.h"

namespace tessera::examples {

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
