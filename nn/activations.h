#pragma once

// Ops as layers, for a `Sequential` or a plan.

#include "tessera/nn/module.h"
#include "tessera/ops/activations.h"
#include "tessera/ops/softmax.h"
#include "tessera/ops/unary.h"

namespace tessera::nn {

class Identity : public Layer {
  DTensor forward(const DTensor& x) const override { return x; }
};

class ReLU : public Layer {
  DTensor forward(const DTensor& x) const override { return relu(x); }
};

class SiLU : public Layer {
  DTensor forward(const DTensor& x) const override { return silu(x); }
};

class Sigmoid : public Layer {
  DTensor forward(const DTensor& x) const override { return sigmoid(x); }
};

class Tanh : public Layer {
  DTensor forward(const DTensor& x) const override { return tanh(x); }
};

class Mish : public Layer {
  DTensor forward(const DTensor& x) const override { return mish(x); }
};

class LogSigmoid : public Layer {
  DTensor forward(const DTensor& x) const override { return logsigmoid(x); }
};

class GELU : public Layer {
 public:
  GELU() = default;
  explicit GELU(const GeluOptions& options) : options_(options) {}

 private:
  DTensor forward(const DTensor& x) const override { return gelu(x, options_); }

  GeluOptions options_;
};

class Softplus : public Layer {
 public:
  Softplus() = default;
  explicit Softplus(const SoftplusOptions& options) : options_(options) {}

 private:
  DTensor forward(const DTensor& x) const override { return softplus(x, options_); }

  SoftplusOptions options_;
};

class LeakyReLU : public Layer {
 public:
  LeakyReLU() = default;
  explicit LeakyReLU(double negative_slope) : negative_slope_(negative_slope) {}

 private:
  DTensor forward(const DTensor& x) const override { return leaky_relu(x, negative_slope_); }

  double negative_slope_ = 0.01;
};

class ELU : public Layer {
 public:
  ELU() = default;
  explicit ELU(double alpha) : alpha_(alpha) {}

 private:
  DTensor forward(const DTensor& x) const override { return elu(x, alpha_); }

  double alpha_ = 1;
};

class Softmax : public Layer {
 public:
  explicit Softmax(int dim) : dim_(dim) {}

 private:
  DTensor forward(const DTensor& x) const override { return softmax(x, dim_); }

  int dim_;
};

class LogSoftmax : public Layer {
 public:
  explicit LogSoftmax(int dim) : dim_(dim) {}

 private:
  DTensor forward(const DTensor& x) const override { return log_softmax(x, dim_); }

  int dim_;
};

}  // namespace tessera::nn
