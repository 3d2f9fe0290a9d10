#include "tessera/context_parallel/detail/composed_gradient.h"

#include <limits>

#include "tessera/ops/detail/generator.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/ops.h"

namespace tessera::detail {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// The dense form of a call, in the compute type. Its matrices broadcast to [batch, key heads,
/// group, queries, keys].
class DenseAttention {
 public:
  DenseAttention(const Tensors& operands, const AttentionSettings& settings)
      : operands_(operands),
        settings_(settings),
        shift_(operands[1].size(2) - operands[0].size(2)),
        distance_(unsqueeze(arange_like(operands[0], 2) + shift_, 1) -
                  arange_like(operands[1], 2)) {}

  /// Divides the heads of `x`, unless they broadcast.
  DTensor grouped(const DTensor& x) const {
    const int64_t key_heads = x.size(1) == 1 ? 1 : operands_[1].size(1);
    return unflatten(x, 1, {key_heads, x.size(1) / key_heads});
  }

  DTensor widened(const DTensor& x) const { return as_type(x, compute_type(operands_[0].dtype())); }

  DTensor by_head(Extra extra) const {
    return grouped(reshape(widened(find(extra)), {1, -1, 1, 1}));
  }

  /// With the bias and ALiBi's term.
  DTensor shifted(DTensor scores) const {
    if (has(Extra::bias)) scores = scores + grouped(widened(find(Extra::bias)));
    if (has(Extra::slopes)) scores = scores - by_head(Extra::slopes) * widened(abs(distance_));
    return scores;
  }

  DTensor visible_keys() const {
    DTensor seen =
        settings_.causal ? distance_ >= 0 : ones_like(distance_, {.dtype = DType::boolean});
    const auto require = [&seen](const DTensor& also) { seen = logical_and(seen, also); };
    const auto by_key = [&](Extra rows) {
      return reshape(find(rows), {operands_[1].size(0), 1, 1, 1, operands_[1].size(2)});
    };
    if (settings_.window > 0) require(distance_ < settings_.window);
    if (has(Extra::documents)) {
      const DTensor ids = by_key(Extra::documents);
      require(transpose(narrow(ids, -1, shift_, operands_[0].size(2)), -1, -2) == ids);
    }
    if (has(Extra::key_mask)) require(by_key(Extra::key_mask));
    if (has(Extra::mask)) require(grouped(find(Extra::mask)));
    if (has(Extra::bias)) require(grouped(widened(find(Extra::bias)) != kHidden));
    return seen;
  }

 private:
  bool has(Extra extra) const { return settings_.extras.has(extra); }
  DTensor find(Extra extra) const { return settings_.find(extra, operands_); }

  const Tensors& operands_;
  const AttentionSettings& settings_;
  /// The position of query 0.
  int64_t shift_;
  DTensor distance_;
};

/// Sums the dims that `shape` broadcasts.
DTensor summed_to(const DTensor& x, const Shape& shape) {
  Dims dims;
  for (int dim = 0; dim < x.ndim(); ++dim) {
    if (shape[dim] != x.size(dim)) dims.push_back(dim);
  }
  return dims.empty() ? x : sum(x, dims, {.keepdim = true});
}

}  // namespace

// The labels are the batch b, the key head h, the head g of its group, the query i, the key j and
// the depth d.
Tensors compose_attention_backward(const Tensors& operands, const AttentionSettings& settings) {
  const DenseAttention dense(operands, settings);
  const DTensor q = dense.grouped(dense.widened(operands[0]));
  const DTensor k = dense.widened(operands[1]);
  const DTensor v = dense.widened(operands[2]);
  const DTensor grad = dense.grouped(dense.widened(operands.back()));

  DTensor scores = einsum("bhgid,bhjd->bhgij", {q, k}) * settings.scale;
  DTensor tangents;
  if (settings.softcap != 0) {
    tangents = tanh(scores / settings.softcap);
    scores = tangents * settings.softcap;
  }
  const DTensor seen = dense.visible_keys();
  const DTensor sees_any = any(seen, -1, {.keepdim = true});
  // A query that sees nothing gets finite scores, and then weights of zero.
  scores = where(seen, dense.shifted(scores), where(sees_any, kHidden, 0));
  DTensor weights = where(seen, softmax(scores, -1), 0);
  DTensor sink_lead;
  if (settings.extras.has(Extra::sinks)) {
    sink_lead =
        dense.by_head(Extra::sinks) - where(sees_any, logsumexp(scores, -1, {.keepdim = true}), 0);
    weights = weights * sigmoid(-sink_lead);
  }

  DTensor kept = weights;
  DTensor by_weights = einsum("bhgid,bhjd->bhgij", {grad, v});
  if (settings.dropout > 0) {
    const double p = settings.dropout;
    const DTensor keeps = dense.grouped(draw_with(settings.find(Extra::draw, operands),
                                                  {Distribution::Kind::bernoulli, 1 - p, 0},
                                                  like(flatten(weights, 1, 2)), DType::boolean));
    const DTensor factor = dense.widened(keeps) * (p == 1 ? 0 : 1 / (1 - p));
    kept = kept * factor;
    by_weights = by_weights * factor;
  }
  const DTensor expected = sum(by_weights * weights, -1, {.keepdim = true});
  const DTensor by_changed = weights * (by_weights - expected);
  DTensor by_scores = by_changed * settings.scale;
  if (tangents.defined()) by_scores = by_scores * (1 - square(tangents));
  Tensors gradients = {flatten(einsum("bhgij,bhjd->bhgid", {by_scores, k}), 1, 2),
                       einsum("bhgij,bhgid->bhjd", {by_scores, q}),
                       einsum("bhgij,bhgid->bhjd", {kept, grad})};
  for (DTensor& gradient : gradients) gradient = as_type(gradient, settings.kept_dtype);
  if (settings.gradients.has(Extra::bias)) {
    gradients.push_back(
        summed_to(flatten(by_changed, 1, 2), settings.find(Extra::bias, operands).shape()));
  }
  if (settings.gradients.has(Extra::sinks)) {
    gradients.push_back(-sum(flatten(sigmoid(sink_lead) * expected, 1, 2), {0, 2, 3}));
  }
  return gradients;
}

}  // namespace tessera::detail
