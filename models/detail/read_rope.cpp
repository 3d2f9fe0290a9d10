// Transformers 5 keeps these numbers under "rope_parameters". Transformers 4 has them at the top of
// the file, and the scaling under "rope_scaling".

#include "tessera/models/detail/read_rope.h"

#include <cmath>

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

using models::ConfigFile;
using models::DecoderConfig;
using models::Rope;

void read_yarn(const ConfigFile& section, Rope& rope) {
  rope.high_turns = section.is_off("beta_fast", "0") ? 32 : section.positive("beta_fast");
  rope.low_turns = section.is_off("beta_slow", "0") ? 1 : section.positive("beta_slow");
  rope.truncates = section.flag("truncate", true);
  const auto gain = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(rope.factor, 1.0));
  };
  const bool has_weights = !section.is_off("mscale", "0") && !section.is_off("mscale_all_dim", "0");
  rope.gain = section.positive(
      "attention_factor",
      has_weights ? gain(section.positive("mscale")) / gain(section.positive("mscale_all_dim"))
                  : gain(1));
  if (rope.theta == 1) section.refuse("rope_theta", "yarn needs another value than 1");
}

Rope read_scaling(const ConfigFile& section, const ConfigFile& file, const DecoderConfig& config,
                  double theta) {
  Rope rope{.theta = section.positive("rope_theta", theta)};
  const char* key = section.has("rope_type") ? "rope_type" : "type";
  // In a Phi-3, "yarn" is an older name of another scaling.
  const std::string kind = config.model_type == "phi3"
                               ? section.choice(key, {"default", "linear", "llama3"})
                               : section.choice(key, {"default", "linear", "llama3", "yarn"});
  if (!section.has(key)) section.require_off("factor", "1");
  section.require_off("mrope_section");
  if (kind == "default") return rope;

  const char* original = "original_max_position_embeddings";
  rope.original_context = file.size(original, section.size(original, config.context));
  const double stretch =
      static_cast<double>(config.context) / static_cast<double>(rope.original_context);
  rope.factor = section.positive("factor", kind == "yarn" ? std::optional(stretch) : std::nullopt);
  rope.scaling = kind == "linear" ? Rope::Scaling::linear
                 : kind == "yarn" ? Rope::Scaling::yarn
                                  : Rope::Scaling::llama3;
  if (kind == "yarn") read_yarn(section, rope);
  if (kind == "llama3") {
    rope.low_turns = section.positive("low_freq_factor");
    rope.high_turns = section.positive("high_freq_factor");
    if (rope.high_turns < rope.low_turns) {
      section.refuse("high_freq_factor",
                     text("it must be at least low_freq_factor, {}", rope.low_turns));
    }
  }
  return rope;
}

/// How many of a head's dims turn. Transformers gives a share of them a meaning in only two
/// families.
int64_t turned_dims(const ConfigFile& section, const ConfigFile& file,
                    const DecoderConfig& config) {
  const bool is_neox = config.model_type == "gpt_neox";
  const char* key = "partial_rotary_factor";
  const ConfigFile& source = section.has(key) ? section : file;
  if (is_neox && !section.has(key)) key = "rotary_pct";
  if (!is_neox && config.model_type != "phi3") source.require_off(key, "1");
  const double share = source.positive(key, is_neox ? 0.25 : 1);
  const auto dims = static_cast<int64_t>(static_cast<double>(config.depth) * std::min(share, 2.0));
  if (share > 1 || dims < 2 || dims % 2 != 0) {
    const std::string reason = text(
        "rotary positions turn pairs, and would turn {} dims of a head of {}", dims, config.depth);
    share != 1 ? source.refuse(key, reason)
               : file.refuse(file.has("head_dim") ? "head_dim" : "hidden_size", reason);
  }
  return dims;
}

}  // namespace

void read_rope(const ConfigFile& file, DecoderConfig& config) {
  file.require_off("rope_interleaved", "false");
  const ConfigFile older = file.section("rope_scaling");
  const ConfigFile newer = file.section("rope_parameters");
  const auto read = [&](const ConfigFile& section, double theta) {
    Rope rope = read_scaling(section, file, config, theta);
    if (const int64_t dims = turned_dims(section, file, config); dims < config.depth)
      rope.dims = dims;
    return rope;
  };
  if (config.model_type == "gemma3_text") {
    config.rope = read(older.with_defaults(newer.section("full_attention")),
                       file.positive("rope_theta", 1e6));
    config.window_rope =
        read(newer.section("sliding_attention"), file.positive("rope_local_base_freq", 1e4));
  } else {
    // The older name replaces the whole of the newer section, unless it is empty.
    const ConfigFile& section = older.empty() ? newer : older;
    for (const char* kind : {"full_attention", "sliding_attention"}) section.require_off(kind);
    config.rope = read(
        section, file.positive(config.model_type == "gpt_neox" ? "rotary_emb_base" : "rope_theta",
                               config.model_type == "mixtral" ? 1e6 : 1e4));
  }
  // A config that gains yarn usually keeps the context that it had.
  if (config.rope.scaling == Rope::Scaling::yarn) {
    const double reach = static_cast<double>(config.rope.original_context) * config.rope.factor;
    config.context = std::max(config.context, static_cast<int64_t>(std::min(reach, 0x1p30)));
  }
}

}  // namespace tessera::detail
