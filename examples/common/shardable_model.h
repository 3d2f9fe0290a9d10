#pragma once

#include <memory>
#include <string>

#include "examples/models/plans.h"

namespace tessera::examples {

/// What decides the meaning of a model's weights.
std::string shape_in_words(const LlamaConfig& config);
std::string shape_in_words(const Gpt2Config& config);

/// A model without its weights yet, and the ways to shard it.
struct ShardableModel {
  explicit ShardableModel(const LlamaConfig& config)
      : model(std::make_unique<Llama>(config)),
        plan(tensor_parallel_plan(config)),
        sequence_plan(sequence_parallel_plan(config)),
        blocks("model.layers.*"),
        vocabulary(config.vocabulary),
        key_heads(config.kv_heads),
        shape(shape_in_words(config)),
        has_dropout(config.training.dropout > 0) {}

  explicit ShardableModel(const Gpt2Config& config)
      : model(std::make_unique<Gpt2>(config)),
        plan(tensor_parallel_plan(config)),
        sequence_plan(sequence_parallel_plan(config)),
        blocks("transformer.h.*"),
        vocabulary(config.vocabulary),
        key_heads(config.heads),
        shape(shape_in_words(config)),
        has_dropout(config.training.dropout > 0) {}

  std::unique_ptr<LanguageModel> model;
  nn::Plan plan;
  nn::Plan sequence_plan;
  /// The pattern of its blocks' names.
  std::string blocks;
  int64_t vocabulary;
  int64_t key_heads;
  std::string shape;
  bool has_dropout;
};

}  // namespace tessera::examples
