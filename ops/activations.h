#pragma once

// Activations beside the common ones of unary.h. They need a floating dtype.

#include "tessera/ops/arguments.h"

namespace tessera {

DTensor leaky_relu(const DTensor& x, double negative_slope = 0.01);
/// x above zero, and else alpha * (exp(x) - 1).
DTensor elu(const DTensor& x, double alpha = 1);

struct SoftplusOptions {
  double beta = 1;
  /// Where beta * x is above it, the result is x.
  double threshold = 20;
};
/// log(1 + exp(beta * x)) / beta
DTensor softplus(const DTensor& x, const SoftplusOptions& options = {});
/// x * tanh(softplus(x))
DTensor mish(const DTensor& x);
DTensor logsigmoid(const DTensor& x);

}  // namespace tessera
