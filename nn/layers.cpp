#include "tessera/nn/layers.h"

#include <cmath>

#include "tessera/base/detail/format.h"
#include "tessera/nn/detail/low_rank_adapter.h"
#include "tessera/nn/detail/parameter_state.h"
#include "tessera/nn/detail/table_initializer.h"
#include "tessera/ops/indexing.h"
#include "tessera/ops/linalg.h"
#include "tessera/ops/norms.h"
#include "tessera/ops/random.h"
#include "tessera/ops/shapes.h"

namespace tessera::nn {
namespace {

Parameter linear_weight(int64_t in, int64_t out, const LinearOptions& options) {
  const Shape shape = options.transposed ? Shape{in, out} : Shape{out, in};
  if (!options.tied_weight.defined()) {
    return {shape, options.initializer ? options.initializer
                                       : uniform(1 / std::sqrt(static_cast<double>(in)))};
  }
  if (options.tied_weight.shape() != shape) {
    detail::fail("Linear: it needs a weight of shape {}, but the tied one has {}", shape,
                 options.tied_weight.shape());
  }
  return options.tied_weight;
}

}  // namespace

Linear::Linear(int64_t in, int64_t out, const LinearOptions& options)
    : weight(linear_weight(in, out, options)),
      bias(options.bias ? Parameter({out}, constant(0)) : Parameter()),
      transposed_(options.transposed) {
  add("weight", weight, {.input_dim = transposed_ ? 0 : 1, .output_dim = transposed_ ? 1 : 0});
  add("bias", bias, {.output_dim = 0});
}

DTensor Linear::forward(const DTensor& x) const {
  const DTensor y = product(x);
  return adapter_ ? adapter_->added_to(y, x, is_training()) : y;
}

DTensor Linear::product(const DTensor& x) const {
  const detail::ParameterState& state = *detail::ParameterState::of(weight);
  if (state.quantized && state.quantizes_transposed == transposed_) {
    return quantized_linear(x, *state.quantized, bias.value());
  }
  const DTensor matrix = weight.value();
  return linear(x, transposed_ ? transpose(matrix, 0, 1) : matrix, bias.value());
}

Embedding::Embedding(int64_t rows, int64_t width, const EmbeddingOptions& options)
    : weight({rows, width}, detail::table_initializer("Embedding", rows, options.initializer,
                                                      options.padding_idx)),
      padding_idx_(options.padding_idx),
      sparse_(options.sparse) {
  add("weight", weight, {.input_dim = 0, .output_dim = 1});
}

DTensor Embedding::forward(const DTensor& indices) const {
  const detail::ParameterState& state = *detail::ParameterState::of(weight);
  if (state.quantized && !*state.quantizes_transposed)
    return quantized_embedding(indices, *state.quantized);
  return embedding(indices, weight.value(), {.padding_idx = padding_idx_, .sparse = sparse_});
}

LayerNorm::LayerNorm(int64_t width, const NormOptions& options)
    : weight({width}, constant(1)), bias({width}, constant(0)), eps_(options.eps) {
  add("weight", weight);
  add("bias", bias);
}

DTensor LayerNorm::forward(const DTensor& x) const {
  return layer_norm(x, weight.value(), bias.value(), {.eps = eps_});
}

RMSNorm::RMSNorm(int64_t width, const NormOptions& options)
    : weight({width}, constant(1)), eps_(options.eps) {
  add("weight", weight);
}

DTensor RMSNorm::forward(const DTensor& x) const {
  return rms_norm(x, weight.value(), {.eps = eps_});
}

Dropout::Dropout(double p) : p_(p) {
  if (!(p >= 0 && p <= 1)) detail::fail("Dropout: p is {}; it must be from 0 to 1", p);
}

DTensor Dropout::forward(const DTensor& x) const { return dropout(x, probability()); }

}  // namespace tessera::nn
