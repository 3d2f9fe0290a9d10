#include "tessera/context_parallel/attention.h"

#include <cmath>

#include "tessera/ops/detail/support.h"
#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera {
namespace {

using namespace detail;

void check_operands(const Signature& call) {
  const Shape& q = call.shapes[0];
  const Shape& k = call.shapes[1];
  const Shape& v = call.shapes[2];
  if (q.size() != 4 || k.size() != 4 || v.size() != 4 || q[0] != k[0] || q[3] != k[3] ||
      k.slice(0, 3) != v.slice(0, 3)) {
    fail(
        "attention: q {}, k {} and v {} must be [batch, heads, length, depth], with one batch "
        "size, one depth for q "
        "and k, and the same heads and length for k and v",
        q, k, v);
  }
  if (k[1] < 1 || q[1] < 1 || q[1] % k[1] != 0)
    fail("attention: {} query heads are not a multiple of {} key heads", q[1], k[1]);
  if (q[3] < 1) fail("attention: q {} and k {} have no depth", q, k);
  if (!is_floating(call.dtypes[0]) || call.dtypes[1] != call.dtypes[0] ||
      call.dtypes[2] != call.dtypes[0]) {
    fail("attention: q, k and v are {}, {} and {}; convert them to one floating dtype",
         call.dtypes[0], call.dtypes[1], call.dtypes[2]);
  }
}

/// The factor of the queries, which the mask needs.
constexpr Rule::Factor kQueries = 0;

struct Terms {
  /// The gradients of k and v are sums over the queries and over the heads of a group.
  Terms(Rule& rule, const Signature& call) {
    check_operands(call);
    const Shape& shape = call.shapes[0];
    const int64_t key_heads = call.shapes[1][1];
    const Rule::Factor queries = rule.reduced(shape[2]);
    const Rule::Factor group = rule.reduced(shape[1] / key_heads);
    const Rule::Factor batch = rule.free(shape[0]);
    const Rule::Factor key_head = rule.free(key_heads);
    const Rule::Factor keys = rule.whole(call.shapes[1][2]);
    const Rule::Factor depth = rule.whole(shape[3]);
    const Rule::Factor value_depth = rule.whole(call.shapes[2][3]);
    const Rule::Dim head = Rule::Dim::product({key_head, group});
    q = {batch, head, queries, depth};
    k = {batch, key_head, keys, depth};
    v = {batch, key_head, keys, value_depth};
    out = {batch, head, queries, value_depth};
    lse = {batch, head, queries};
    rule.operand(q).operand(k).operand(v).work(4 / static_cast<double>(shape[3]));
  }

  Rule::Term q;
  Rule::Term k;
  Rule::Term v;
  Rule::Term out;
  Rule::Term lse;
};

const Op kAttention("attention", [](const Signature& call) {
  Rule rule;
  const Terms terms(rule, call);
  const DType wide = compute_type(call.dtypes[0]);
  return rule.result(terms.out, call.dtypes[0]).result(terms.lse, wide);
});

const Op kAttentionBackward("attention_backward", [](const Signature& call) {
  Rule rule;
  const Terms terms(rule, call);
  const DType wide = compute_type(call.dtypes[0]);
  rule.operand(terms.out).operand(terms.lse).operand(terms.out);
  return rule.result(terms.q, wide).result(terms.k, wide).result(terms.v, wide);
});

/// In the compute type, with rows that a matrix product can read.
Tensor as_rows(const Tensor& shard) {
  const Tensor wide = shard.to(compute_type(shard.dtype()));
  const bool readable =
      wide.strides()[3] == 1 && (wide.shape()[2] == 1 || wide.strides()[2] >= wide.shape()[3]);
  return readable ? wide : wide.clone();
}

/// One rank's part of a call.
class LocalProblem {
 public:
  LocalProblem(const Call& call, int64_t queries, const AttentionOptions& options)
      : query_positions_(call.indices(kQueries).to_vector()),
        key_positions_(Runs::range(0, call[1].shape()[2]).to_vector()) {
    for (int64_t& position : query_positions_) position += call[1].shape()[2] - queries;
    const double scale =
        options.scale.value_or(1 / std::sqrt(static_cast<double>(call[0].shape()[3])));
    problem_ = {as_rows(call[0]), as_rows(call[1]), as_rows(call[2]),
                query_positions_, key_positions_,   scale,
                options.causal};
  }

  const AttentionProblem& operator*() const { return problem_; }

 private:
  std::vector<int64_t> query_positions_;
  std::vector<int64_t> key_positions_;
  AttentionProblem problem_;
};

Gradients attention_backward(const std::vector<SavedTensor>& saved, const DTensor& grad,
                             const AttentionOptions& options) {
  std::vector<DTensor> operands;
  operands.reserve(saved.size() + 1);
  for (const SavedTensor& tensor : saved) operands.push_back(tensor.get());
  operands.push_back(grad);
  const Call call(kAttentionBackward, operands);
  const auto zeros = [&](int i) {
    return Tensor::full(call.shape(i), 0, call.dtype(i), call.device());
  };
  const Tensor grads[] = {zeros(0), zeros(1), zeros(2)};
  if (const auto* run = kernels(call[3])) {
    run->fused().attention_backward(*LocalProblem(call, grad.shape()[2], options),
                                    call[3].to(call.dtype()).contiguous(), call[4].contiguous(),
                                    as_rows(call[5]), grads[0], grads[1], grads[2]);
  }
  return {call.wrap(grads[0], 0), call.wrap(grads[1], 1), call.wrap(grads[2], 2)};
}

}  // namespace

DTensor attention(const DTensor& q, const DTensor& k, const DTensor& v,
                  const AttentionOptions& options) {
  const Call call(kAttention, {q, k, v});
  const Tensor out = Tensor::empty(call.shape(0), call.dtype(1), call.device());
  const Tensor lse = call.empty(1);
  if (const auto* run = kernels(out))
    run->fused().attention(*LocalProblem(call, q.shape()[2], options), out, lse);
  DTensor y = call.wrap(out.to(q.dtype()));
  if (should_record({q, k, v})) {
    const std::vector<SavedTensor> saved = {SavedTensor(q), SavedTensor(k), SavedTensor(v),
                                            SavedTensor(y), SavedTensor(call.wrap(lse, 1))};
    record("attention", {y}, {q, k, v}, [saved, options](const Backward& backward) {
      return attention_backward(saved, backward.grad(), options);
    });
  }
  return y;
}

}  // namespace tessera
