#include "tessera/nn/embedding_bag.h"

#include "tessera/base/detail/scoped.h"
#include "tessera/nn/detail/table_initializer.h"
#include "tessera/ops/detail/support.h"

namespace tessera::nn {

EmbeddingBag::EmbeddingBag(int64_t rows, int64_t width, const EmbeddingBagLayerOptions& options)
    : weight({rows, width}, detail::table_initializer("EmbeddingBag", rows, options.initializer,
                                                      options.padding_idx)),
      options_{.mode = options.mode,
               .include_last_offset = options.include_last_offset,
               .padding_idx = options.padding_idx,
               .sparse = options.sparse} {
  add("weight", weight, {.input_dim = 0, .output_dim = 1});
}

DTensor EmbeddingBag::operator()(const DTensor& indices, const DTensor& offsets,
                                 const DTensor& per_sample_weights) const {
  const detail::Scoped<DTensor> bags(offsets_, offsets);
  const detail::Scoped<DTensor> factors(options_.per_sample_weights, per_sample_weights);
  return (*this)(indices);
}

DTensor EmbeddingBag::forward(const DTensor& indices) const {
  const DTensor table = weight.value();
  EmbeddingBagOptions options = options_;
  // Under mixed precision the table is of a half type.
  DTensor& factors = options.per_sample_weights;
  if (factors.defined() && is_floating(factors.dtype()))
    factors = detail::as_type(factors, table.dtype());
  return embedding_bag(indices, table, offsets_, options);
}

}  // namespace tessera::nn
