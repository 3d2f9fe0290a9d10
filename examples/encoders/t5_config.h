#pragma once

#include <cmath>

#include "tessera/models/config_file.h"
#include "tessera/ops/norms.h"

namespace tessera::examples {

struct T5Config {
  explicit T5Config(const models::ConfigFile& file)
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

}  // namespace tessera::examples
