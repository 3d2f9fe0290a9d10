#include "tessera/models/detail/read_experts.h"

#include <algorithm>

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

using models::ConfigFile;
using models::DecoderConfig;

constexpr int64_t kMostExperts = 1 << 14;

void read_qwen_experts(const ConfigFile& file, DecoderConfig& config) {
  models::ExpertsConfig& experts = config.experts;
  // Transformers 5 writes a Qwen 3's number under the name that the other types use.
  const bool is_renamed = config.model_type == "qwen3_moe" && file.has("num_local_experts");
  experts.count = file.size(is_renamed ? "num_local_experts" : "num_experts", {}, kMostExperts);
  experts.hidden = file.size("moe_intermediate_size");
  experts.normalize = file.flag("norm_topk_prob", false);
  if (config.model_type == "qwen2_moe")
    experts.shared_hidden = file.size("shared_expert_intermediate_size");
  const std::vector<int64_t> listed = file.token_ids("mlp_only_layers");
  const int64_t step = file.size("decoder_sparse_step", 1);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if ((layer + 1) % step != 0 || std::ranges::count(listed, layer) > 0)
      experts.dense_layers.push_back(layer);
  }
}

void read_granite_scales(const ConfigFile& file, DecoderConfig& config) {
  config.embedding_scale = file.positive("embedding_multiplier", 1);
  config.residual_scale = file.positive("residual_multiplier", 1);
  config.attention_scale = file.positive("attention_multiplier", 1);
  config.logit_scale = 1 / file.positive("logits_scaling", 1);
}

}  // namespace

void read_experts(const ConfigFile& file, DecoderConfig& config) {
  models::ExpertsConfig& experts = config.experts;
  if (config.model_type.starts_with("qwen")) {
    read_qwen_experts(file, config);
  } else {
    experts.count = file.size("num_local_experts", {}, kMostExperts);
    experts.hidden = config.hidden;
  }
  if (config.model_type == "granitemoe") read_granite_scales(file, config);
  experts.top_k = file.size("num_experts_per_tok");
  if (experts.top_k > experts.count)
    file.refuse("num_experts_per_tok", text("it must be at most the {} experts", experts.count));
  file.choice("hidden_act", {"silu", "swish"});
  // Transformers adds the loss only where the routers' logits are asked for.
  if (file.flag("output_router_logits", false) && !file.is_off("router_aux_loss_coef", "0"))
    experts.balance_loss = file.positive("router_aux_loss_coef");
}

}  // namespace tessera::detail
