#include "tessera/context_parallel/detail/composed_gradient.h"

#include <limits>

#include "tessera/ops/detail/generator.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/ops.h"

namespace tessera::detail {
namespace {

/// Which keys each query sees, as bool that broadcasts to [batch, 1, 1, queries, keys].
DTensor visible_keys(const Tensors& operands, const AttentionSettings& settings) {
  const DTensor& q = operands[0];
  const DTensor& k = operands[1];
  const int64_t shift = k.size(2) - q.size(2);
  const DTensor distance = unsqueeze(arange_like(q, 2) + shift, 1) - arange_like(k, 2);
  DTensor seen = settings.causal ? distance >= 0 : ones_like(distance, {.dtype = DType::boolean});
  if (settings.window > 0) seen = logical_and(seen, distance < settings.window);
  const auto by_key = [&](const DTensor& rows) {
    return reshape(rows, {k.size(0), 1, 1, 1, k.size(2)});
  };
  if (settings.has_documents) {
    const DTensor ids = by_key(operands[AttentionSettings::documents()]);
    seen = logical_and(seen, transpose(narrow(ids, -1, shift, q.size(2)), -1, -2) == ids);
  }
  return settings.has_key_mask ? logical_and(seen, by_key(operands[settings.key_mask()])) : seen;
}

}  // namespace

// The labels are the batch b, the key head h, the head g of its group, the query i, the key j and
// the depth d.
Tensors compose_attention_backward(const Tensors& operands, const AttentionSettings& settings) {
  const DType wide = compute_type(operands[0].dtype());
  const DTensor k = as_type(operands[1], wide);
  const DTensor v = as_type(operands[2], wide);
  const auto grouped = [&](const DTensor& x) {
    return unflatten(x, 1, {k.size(1), x.size(1) / k.size(1)});
  };
  const DTensor q = grouped(as_type(operands[0], wide));
  const DTensor grad = grouped(as_type(operands.back(), wide));

  const DTensor seen = visible_keys(operands, settings);
  const DTensor scores = einsum("bhgid,bhjd->bhgij", {q, k}) * settings.scale;
  // A query that sees nothing gets finite scores, and then weights of zero.
  const DTensor hidden =
      where(any(seen, -1, {.keepdim = true}), -std::numeric_limits<double>::infinity(), 0);
  const DTensor weights = where(seen, softmax(where(seen, scores, hidden), -1), 0);

  DTensor kept = weights;
  DTensor by_weights = einsum("bhgid,bhjd->bhgij", {grad, v});
  if (settings.dropout > 0) {
    const double p = settings.dropout;
    const DTensor keeps =
        grouped(draw_with(operands[settings.draw()], {Distribution::Kind::bernoulli, 1 - p, 0},
                          like(flatten(weights, 1, 2)), DType::boolean));
    const DTensor factor = to(keeps, wide) * (p == 1 ? 0 : 1 / (1 - p));
    kept = kept * factor;
    by_weights = by_weights * factor;
  }
  const DTensor by_scores =
      weights * (by_weights - sum(by_weights * weights, -1, {.keepdim = true})) * settings.scale;
  Tensors gradients = {flatten(einsum("bhgij,bhjd->bhgid", {by_scores, k}), 1, 2),
                       einsum("bhgij,bhgid->bhjd", {by_scores, q}),
                       einsum("bhgij,bhgid->bhjd", {kept, grad})};
  for (DTensor& gradient : gradients) gradient = as_type(gradient, settings.kept_dtype);
  return gradients;
}

}  // namespace tessera::detail
