#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "tessera/context_parallel/attention.h"
#include "tessera/models/config_file.h"
#include "tessera/nn/layers.h"
#include "tessera/nn/parallelize.h"
#include "tessera/ops/ops.h"

namespace tessera::examples {

using models::ConfigFile;

/// [batch, length, heads * depth] to [batch, heads, length, depth].
inline DTensor split_heads(const DTensor& x, int64_t depth) {
  return x.unflatten(2, {-1, depth}).transpose(1, 2);
}

inline DTensor merge_heads(const DTensor& x) { return x.transpose(1, 2).flatten(2); }

/// `attention`, or a stand-in for it.
using Attend = DTensor (*)(const DTensor& q, const DTensor& k, const DTensor& v,
                           const AttentionOptions& options);

/// What `attention` computes for these models, with all scores in memory.
inline DTensor composed_attention(const DTensor& q, const DTensor& k, const DTensor& v,
                                  const AttentionOptions& options) {
  DTensor scores = matmul(q, transpose(k, 2, 3)) *
                   options.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3))));
  if (options.bias.defined()) scores = scores + options.bias;
  scores = where(reshape(options.key_mask, {q.size(0), 1, 1, -1}), scores, -INFINITY);
  return matmul(softmax(scores, -1), v);
}

/// A model from tokens to their features. It is one-device code: the plan cuts its weights, and the
/// layout of the tokens cuts the batch and the sequence.
class Encoder : public nn::Module {
 public:
  /// From [batch, length] ids, and bools that are false for padding, to [batch, length, width].
  virtual DTensor operator()(const DTensor& tokens, const DTensor& is_token,
                             Attend attend) const = 0;
  virtual nn::Plan tensor_parallel_plan() const = 0;
  /// The starts of the names of stored tensors that it has no use for.
  virtual std::vector<std::string> unused_weights() const = 0;
};

}  // namespace tessera::examples
