#pragma once

#include "tessera/nn/layers.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/unary.h"

#include "examples/models/kv_cache.h"

namespace tessera::examples {

struct TrainingOptions {
  /// On the attention weights, and on what each branch adds to the residual stream.
  double dropout = 0;
  /// Blocks keep only their inputs for backward.
  bool recompute = false;
};

/// For rows that hold several documents: each token's position in its own, and that one's id. Both
/// are [batch, length], or undefined.
struct Packing {
  DTensor positions = {};
  DTensor documents = {};
};

/// A model that predicts each next token.
class LanguageModel : public nn::Module {
 public:
  /// From tokens, [batch, length], to [batch, length, width]. With a cache they follow those in it.
  virtual DTensor features(const DTensor& tokens, KvCache* cache, const Packing& packing) const = 0;
  DTensor features(const DTensor& tokens, KvCache* cache) const {
    return features(tokens, cache, {});
  }
  /// From features to [batch, length, vocabulary].
  virtual DTensor logits(const DTensor& features) const = 0;

  DTensor operator()(const DTensor& tokens, KvCache* cache = nullptr,
                     const Packing& packing = {}) const {
    return logits(features(tokens, cache, packing));
  }

 protected:
  static DTensor positions_of(const DTensor& tokens, const KvCache* cache, const Packing& packing) {
    return packing.positions.defined() ? packing.positions
                                       : arange_like(tokens, 1) + (cache ? cache->length : 0);
  }

  /// The tokens' rows of `table`. If that is stored in a half type, they and so all later
  /// activations are float32 on the CPU: decoding is bound by reading the weights, and loses
  /// nothing by it. A GPU's tensor cores need halves on both sides.
  static DTensor embed(const nn::Embedding& table, const DTensor& tokens) {
    const DTensor rows = table(tokens);
    const DType stored = table.weight.stored().dtype();
    return stored != compute_type(stored) && rows.mesh().device() != Device::cuda
               ? to(rows, DType::float32)
               : rows;
  }
};

}  // namespace tessera::examples
