#include "tessera/ops/activations.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/special.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;

DTensor activation_input(std::string_view op, const DTensor& x) {
  require_floating(op, x);
  return widened(with_nothing_pending(x));
}

}  // namespace

DTensor leaky_relu(const DTensor& x, double negative_slope) {
  const Composition steps("leaky_relu");
  require_floating("leaky_relu", x);
  const DTensor values = with_nothing_pending(x);
  return where(values > 0, values, values * negative_slope);
}

DTensor elu(const DTensor& x, double alpha) {
  const Composition steps("elu");
  const DTensor values = activation_input("elu", x);
  const DTensor is_positive = values > 0;
  // The branch that is not taken must not overflow, or its gradient would be NaN.
  return as_type(where(is_positive, values, alpha * expm1(where(is_positive, 0, values))),
                 x.dtype());
}

DTensor softplus(const DTensor& x, const SoftplusOptions& options) {
  const Composition steps("softplus");
  const DTensor values = activation_input("softplus", x);
  const bool is_plain = options.beta == 1;
  const DTensor scaled = is_plain ? values : values * options.beta;
  const DTensor curve = logaddexp(scaled, 0);
  return as_type(where(scaled > options.threshold, values, is_plain ? curve : curve / options.beta),
                 x.dtype());
}

DTensor mish(const DTensor& x) {
  const Composition steps("mish");
  const DTensor values = activation_input("mish", x);
  return as_type(values * tanh(logaddexp(values, 0)), x.dtype());
}

DTensor logsigmoid(const DTensor& x) {
  const Composition steps("logsigmoid");
  return as_type(-logaddexp(-activation_input("logsigmoid", x), 0), x.dtype());
}

}  // namespace tessera
