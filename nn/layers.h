#pragma once

#include "tessera/nn/module.h"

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

class Linear : public Module {
 public:
  Linear(int64_t in, int64_t out, const LinearOptions& options = {});

  DTensor operator()(const DTensor& x) const;

  const Parameter weight;
  const Parameter bias;

 private:
  bool transposed_;
};

struct EmbeddingOptions {
  Initializer initializer = normal(1);
};

/// Its input dim is the rows, so a row-wise style cuts the vocabulary.
class Embedding : public Module {
 public:
  Embedding(int64_t rows, int64_t width, const EmbeddingOptions& options = {});

  DTensor operator()(const DTensor& indices) const;

  const Parameter weight;
};

struct NormOptions {
  double eps = 1e-5;
};

class LayerNorm : public Module {
 public:
  explicit LayerNorm(int64_t width, const NormOptions& options = {});

  DTensor operator()(const DTensor& x) const;

  const Parameter weight;
  const Parameter bias;

 private:
  double eps_;
};

class RMSNorm : public Module {
 public:
  explicit RMSNorm(int64_t width, const NormOptions& options = {});

  DTensor operator()(const DTensor& x) const;

  const Parameter weight;

 private:
  double eps_;
};

}  // namespace tessera::nn
