#include "examples/common/shardable_model.h"

#include <fmt/core.h>

namespace tessera::examples {

// Checkpoints keep these words, and a resumed run compares them.

std::string shape_in_words(const LlamaConfig& config) {
  return fmt::format(
      "{} layers, width {}, hidden {}, {}/{} heads of depth {}, rope_theta {} and eps {}",
      config.layers, config.width, config.hidden, config.heads, config.kv_heads, config.depth,
      config.rope_theta, config.eps);
}

std::string shape_in_words(const Gpt2Config& config) {
  return fmt::format("{} layers, width {}, hidden {}, {} heads, {} GELU and eps {}", config.layers,
                     config.width, config.hidden, config.heads,
                     config.approximate_gelu ? "approximate" : "exact", config.eps);
}

}  // namespace tessera::examples
