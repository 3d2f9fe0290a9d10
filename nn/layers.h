#pragma once

#include "tessera/nn/module.h"
#include "tessera/ops/norms.h"

namespace tessera::nn {

struct LinearOptions {
  bool bias = true;
  /// Keeps the weight as [in, out], as GPT-2's files do.
  bool transposed = false;
  /// For the weight; by default uniform within 1 / sqrt(in). The bias starts at zero.
  Initializer initializer = {};
  /// Another layer's weight, to share in place of one of its own.
  Parameter tied_weight = {};
};

class Linear : public Layer {
 public:
  Linear(int64_t in, int64_t out, const LinearOptions& options = {});

  const Parameter weight;
  const Parameter bias;

  /// Whether the weight is [in, out].
  bool is_transposed() const { return transposed_; }

 private:
  friend struct detail::LowRankAdapter;

  DTensor forward(const DTensor& x) const override;
  DTensor product(const DTensor& x) const;

  bool transposed_;
  mutable std::shared_ptr<const detail::LowRankAdapter> adapter_;
};

struct EmbeddingOptions {
  Initializer initializer = normal(1);
  /// A row that starts as zeros and gets no gradient from look-ups; -1 is the last.
  std::optional<int64_t> padding_idx = {};
  /// As for `embedding`.
  bool sparse = false;
};

/// Its input dim is the rows, so a row-wise style cuts the vocabulary.
class Embedding : public Layer {
 public:
  Embedding(int64_t rows, int64_t width, const EmbeddingOptions& options = {});

  const Parameter weight;

 private:
  DTensor forward(const DTensor& indices) const override;

  std::optional<int64_t> padding_idx_;
  bool sparse_;
};

class LayerNorm : public Layer {
 public:
  explicit LayerNorm(int64_t width, const NormOptions& options = {});

  const Parameter weight;
  const Parameter bias;

 private:
  DTensor forward(const DTensor& x) const override;

  double eps_;
};

class RMSNorm : public Layer {
 public:
  explicit RMSNorm(int64_t width, const NormOptions& options = {});

  const Parameter weight;

 private:
  DTensor forward(const DTensor& x) const override;

  double eps_;
};

/// Does nothing outside training.
class Dropout : public Layer {
 public:
  explicit Dropout(double p);

  /// What applies now: zero outside training.
  double probability() const { return is_training() ? p_ : 0; }

 private:
  DTensor forward(const DTensor& x) const override;

  double p_;
};

}  // namespace tessera::nn
