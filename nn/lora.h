#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tessera/nn/module.h"

namespace tessera::nn {

struct LoraOptions {
  /// Patterns of `Linear` layers, such as "model.layers.*.self_attn.q_proj".
  std::vector<std::string> layers;
  int64_t rank = 8;
  /// An adapter's output is multiplied by alpha / rank. By default alpha is the rank.
  std::optional<double> alpha = {};
  /// On an adapter's input.
  double dropout = 0;
};

/// Gives each chosen layer the parameters `lora_A`, [rank, in], and `lora_B`, [out, rank], whose
/// product is added to its weight, and freezes all other parameters of `module`. Call it before any
/// plan, which then cuts the adapters with their layers. `load_pretrained` initialises them:
/// `lora_B` starts as zeros, so the model starts as it was.
void add_lora(const Module& module, const LoraOptions& options);

/// Adds each adapter's product to its layer's weight, and removes the adapter. All ranks call it.
void merge_lora(const Module& module);

}  // namespace tessera::nn
