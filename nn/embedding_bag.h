#pragma once

#include "tessera/nn/module.h"
#include "tessera/ops/embedding_bag.h"

namespace tessera::nn {

/// All but the initializer mean what they do for `embedding_bag`.
struct EmbeddingBagLayerOptions {
  EmbeddingBagMode mode = EmbeddingBagMode::mean;
  bool include_last_offset = false;
  std::optional<int64_t> padding_idx = {};
  bool sparse = false;
  Initializer initializer = normal(1);
};

/// A table whose rows are looked up in bags. A row-wise style cuts its rows, and a column-wise one
/// its width.
class EmbeddingBag : public Layer {
 public:
  EmbeddingBag(int64_t rows, int64_t width, const EmbeddingBagLayerOptions& options = {});

  /// Without offsets, each row of the indices is a bag.
  using Layer::operator();
  DTensor operator()(const DTensor& indices, const DTensor& offsets,
                     const DTensor& per_sample_weights = {}) const;

  const Parameter weight;

 private:
  DTensor forward(const DTensor& indices) const override;

  /// A plan adapts the call with one tensor, so the other two wait here while that runs.
  mutable DTensor offsets_;
  mutable EmbeddingBagOptions options_;
};

}  // namespace tessera::nn
