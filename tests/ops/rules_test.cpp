// Every op under the rule checker. An op that no sample reaches fails the test.

#include <cmath>
#include <limits>

#include "tessera/context_parallel/attention.h"
#include "tessera/dtensor/op.h"
#include "tessera/inspect/rule_checker.h"
#include "tessera/moe/detail/composed_experts.h"
#include "tessera/moe/swiglu_experts.h"
#include "tessera/ops/ops.h"

#include "tests/support/dice.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using enum DType;
using Tensors = std::vector<DTensor>;

struct Sample {
  const char* text;
  Tensors (*function)(const Tensors&);
  std::vector<Tensor> inputs;
  CheckRuleOptions options = {};
};

/// The text and the function of a sample whose results are these expressions of x[0], x[1], ...
#define OF(...) #__VA_ARGS__, []([[maybe_unused]] const Tensors& x) { return Tensors{__VA_ARGS__}; }

Dice& dice() {
  static Dice shared(1);
  return shared;
}

Tensor reals(const Shape& shape, double low = -2, double high = 2) {
  std::vector<double> values(numel(shape));
  for (double& value : values) value = low + (high - low) * (dice().below(9973) + 0.5) / 9973;
  return Tensor::from(values, shape);
}

/// From `low` up to but without `high`, and so with ties.
Tensor integers(const Shape& shape, int low, int high, DType dtype = int64) {
  std::vector<int64_t> values(numel(shape));
  for (int64_t& value : values) value = low + dice().below(high - low);
  return Tensor::from(values, shape).to(dtype);
}

/// A copy of `x` after `change`, which is in place.
DTensor after(const DTensor& x, const std::function<void(DTensor&)>& change) {
  DTensor y = clone(x);
  change(y);
  return y;
}
#define AFTER(change) after(x[0], [&](DTensor& y) { change; })

std::vector<Sample> elementwise_samples() {
  const Tensor a = reals({4, 3});
  const Tensor b = reals({4, 3});
  const Tensor row = reals({3});
  const Tensor positive = reals({4, 3}, 0.2, 3);
  const Tensor tied = integers({4, 3}, -2, 3, float64);
  const Tensor whole = integers({4, 3}, -9, 9);
  const Tensor mask = integers({4, 3}, 0, 2, boolean);
  const Tensor odd = Tensor::from<double>({1, NAN, -INFINITY, 0, INFINITY});
  const CheckRuleOptions rounds = {.finite_differences = false};
  // An op that reduces its operand does so for those after it, which is why each has a clone.
#define EACH(op) op(clone(x[0]))
#define BOTH(op) op(clone(x[0]), clone(x[1]))
  return {
      {OF(EACH(neg), EACH(abs), EACH(sign), EACH(floor), EACH(square), EACH(relu)), {a}},
      {OF(EACH(exp), EACH(expm1), EACH(sin), EACH(cos), EACH(tanh), EACH(erf)), {a}},
      {OF(EACH(sigmoid), EACH(silu), EACH(gelu), gelu(x[0], {.approximate = true})), {a}},
      {OF(EACH(reciprocal), EACH(sqrt), EACH(rsqrt), EACH(log), EACH(log1p)), {positive}},
      {OF(EACH(neg), EACH(abs), EACH(floor), EACH(relu), EACH(exp), EACH(sigmoid)), {whole}},
      {OF(EACH(isnan), EACH(isfinite), EACH(logical_not), EACH(relu), EACH(amax), EACH(argmin)),
       {odd},
       {.constants = {0}}},
      {OF(to(clone(x[0]), float32), to(clone(x[0]), int32), to(x[0], boolean)), {a}, rounds},
      {OF(to(clone(x[0]), float64), contiguous(transpose(x[0], 0, 1))), {a.to(float32)}},
      {OF(to(clone(x[0]), uint8), to(clone(x[0]), float32), to(x[0], boolean)), {whole}},
      {OF(BOTH(add), BOTH(sub), BOTH(mul), BOTH(maximum), BOTH(minimum)), {a, b}},
      {OF(BOTH(add), BOTH(sub), BOTH(mul), BOTH(maximum), BOTH(minimum)), {reals({4, 1}), row}},
      {OF(BOTH(add), BOTH(sub), BOTH(mul), BOTH(maximum), BOTH(minimum)), {tied, whole}},
      {OF(BOTH(add), BOTH(mul), BOTH(maximum), BOTH(logical_and), BOTH(logical_or)),
       {mask, integers({3}, 0, 2, boolean)}},
      {OF(BOTH(add), BOTH(sub), BOTH(mul), BOTH(minimum), sum(x[0], 0)),
       {integers({4, 3}, 0, 256, uint8), integers({3}, 0, 256, uint8)}},
      {OF(BOTH(add), BOTH(mul), softmax(x[0], 0), sum(x[1], 1)), {a.to(bfloat16), b.to(float16)}},
      {OF(x[0] + 1, 2 - x[0], x[0] * -3, x[0] / 4, maximum(clone(x[0]), 0.5), pow(x[0], 3)), {a}},
      {OF(clone(x[0]) / 0, -INFINITY * clone(x[0]), clone(x[0]) * 1e60, AFTER(y /= 1e-60)),
       {a.to(float32)},
       {.constants = {0}}},
      {OF(BOTH(div), BOTH(remainder), BOTH(floor_divide), pow(x[1], x[0])), {a, positive}},
      {OF(BOTH(div), BOTH(remainder), BOTH(floor_divide), BOTH(pow)),
       {whole, integers({3}, 1, 4, int32)}},
      {OF(BOTH(eq), BOTH(ne), BOTH(lt), BOTH(le), BOTH(gt), BOTH(ge)),
       {tied, integers({3}, -2, 3)}},
      {OF(BOTH(swiglu), swiglu(x[0], x[2])), {a, b, row}},
      {OF(rotary_embedding(x[0], x[1], x[2])),
       {reals({2, 3, 4}), reals({3, 2}), reals({3, 2})},
       {.constants = {1, 2}}},
      {OF(rotary_embedding(x[0], x[1], x[2])), {reals({3, 4}), reals({3, 2}), reals({2})}},
      {OF(lerp(x[0], x[1], x[2]), lerp(x[0], x[1], 0.75)), {a, b, row}},
      {OF(clamp(x[0], {.min = -1, .max = 0.5})), {a}},
      {OF(where(x[0], x[1], x[2]), masked_fill(x[1], x[0], 3)), {mask, a, row}},
      {OF(tril(x[0], -1), triu(x[0])), {a}},
      {OF(AFTER(y += x[1]), AFTER(y -= x[1]), AFTER(y *= x[1]), AFTER(y /= x[1])), {a, positive}},
      {OF(AFTER(y += x[1]), AFTER(y -= 1), AFTER(y *= x[1]), AFTER(y /= x[1])),
       {a, reals({3}, 1, 2)},
       {.constants = {0, 1}}},
      {OF(AFTER(copy_(y, x[1])), AFTER(fill_(y, 2)), AFTER(clamp_(y, {.min = 0}))), {a, row}},
      {OF(AFTER(write_slice_(y, x[1], 0, 1))), {a, reals({2, 3})}},
  };
}

std::vector<Sample> reduction_samples() {
  const Tensor a = reals({5, 4});
  const Tensor tied = integers({5, 4}, -2, 3, float64);
  const Tensor row = reals({4});
  const Tensor labels = Tensor::from<int64_t>({3, -100, 0, 1, 3});
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return {
      {OF(sum(x[0], 0), mean(x[0]), amax(clone(x[0]), 1), amin(clone(x[0])), prod(x[0], 0)), {a}},
      {OF(amax(clone(x[0]), 0, {.keepdim = true}), prod(clone(x[0]), 1), any(x[0], 0),
          all(x[0], 1)),
       {tied}},
      {OF(EACH(sum), prod(clone(x[0]), 1), EACH(amin), cumsum(x[0], 0)), {tied.to(int32)}},
      {OF(sum(x[0], 0), prod(x[0], 0), any(x[0], 0), cumsum(x[0], 1)), {reals({0, 3})}},
      {OF(cumsum(x[0], 0)), {a}},
      {OF(var(x[0], 0), stddev(x[0])), {a}},
      {OF(vector_norm(x[0], 0), vector_norm(x[0], 1, {.ord = 3}), vector_norm(x[0], {}, {.ord = 1}),
          vector_norm(x[0], 0, {.ord = kInfinity}), vector_norm(x[0], 0, {.ord = 0})),
       {a}},
      {OF(logsumexp(clone(x[0]), 0), softmax(clone(x[0]), 1), log_softmax(x[0], 0)), {a}},
      {OF(logsumexp(clone(x[0]), 1), softmax(clone(x[0]), 0), log_softmax(x[0], 1)), {a}},
      {OF(layer_norm(x[0], x[1], x[2])), {a, row, reals({4})}},
      {OF(rms_norm(x[0], x[1]), layer_norm(x[0])), {a, row}},
      {OF(argmax(x[0]), argmin(x[0], 0), max(x[0], 1).values, min(x[0], 0).indices), {tied}},
      {OF(topk(x[0], 2, 0).values, sort(x[0]).values, min(x[0], 0).values), {a}},
      {OF(topk(x[0], 3, -1, {.largest = false}).indices, argsort(x[0], 0, {true})), {tied}},
      {OF(cross_entropy(x[0], x[1])), {a, labels}},
      {OF(cross_entropy(x[0], x[1], {x[2], -100, 0.2, Reduction::none}),
          cross_entropy(x[0], x[1], {.weight = x[2]})),
       {a, labels, reals({4}, 0.5, 2)},
       {.constants = {2}}},
      {OF(mse_loss(x[0], x[1]), binary_cross_entropy_with_logits(x[0], x[1], {x[2], x[2]})),
       {a, reals({5, 4}, 0, 1), row}},
  };
}

std::vector<Sample> math_samples() {
  const Tensor a = reals({4, 3});
  const Tensor row = reals({3});
  const Tensor small = reals({3, 2}, -0.9, 0.9);
  const Tensor shares = reals({4, 3}, 0.1, 1);
  const Tensor whole = integers({4, 3}, -9, 9);
  const Tensor with_zeros = Tensor::from<double>({2, 0, 0, 0, 3, 0, -1, 0, 2, 4, 5, 0}, {4, 3});
  return {
      {OF(EACH(tan), EACH(asin), EACH(acos), EACH(atanh), EACH(erfinv), EACH(lgamma)), {small}},
      {OF(EACH(atan), EACH(sinh), EACH(cosh), EACH(asinh), EACH(exp2), EACH(erfc)), {small}},
      {OF(EACH(acosh), EACH(log2), EACH(log10), EACH(ceil), EACH(round), EACH(trunc)),
       {reals({5}, 1.2, 4)}},
      {OF(EACH(softplus), EACH(elu), EACH(mish), EACH(logsigmoid), EACH(leaky_relu)), {small}},
      {OF(BOTH(atan2), BOTH(hypot), BOTH(logaddexp)), {small, reals({2})}},
      {OF(BOTH(bitwise_and), BOTH(bitwise_or), BOTH(bitwise_xor), BOTH(logical_xor)),
       {whole, integers({3}, -2, 3)}},
      {OF(cumprod(x[0], 0)), {with_zeros}},
      {OF(logcumsumexp(clone(x[0]), 0), cummax(clone(x[0]), 0).values, diff(x[0], 2, 0)), {a}},
      {OF(cummin(clone(x[0]), 0).indices, cumprod(clone(x[0]), 1), median(x[0], 0).indices),
       {whole}},
      {OF(EACH(median), EACH(normalize), cosine_similarity(x[0], x[1])), {a, row}},
      {OF(BOTH(l1_loss), BOTH(huber_loss), BOTH(kl_div), BOTH(cross_entropy)), {a, shares}},
      {OF(nll_loss(x[0], x[1], {x[2]}), tensor_literals::tensor({1, 2}, x[0].mesh())),
       {a, Tensor::from<int64_t>({2, -100, 0, 1}), reals({3}, 0.5, 2)},
       {.constants = {2}}},
  };
}

std::vector<Sample> movement_samples() {
  const Tensor a = reals({6, 4});
  const Tensor picks = integers({5}, 0, 6);
  const Tensor index = integers({5, 4}, 0, 6);
  return {
      {OF(reshape(x[0], {4, 6}), flatten(x[0]), unflatten(x[0], 0, {2, 3})), {a}},
      {OF(squeeze(x[0]), permute(x[0], {2, 0, 1}), expand(x[0], {2, 3, 2, 2})), {reals({3, 1, 2})}},
      {OF(repeat_interleave(x[0], 2, 0), slice(x[0], 0, 1, {}, 2), select(x[0], 1, -1)), {a}},
      {OF(chunk(x[0], 4)[1], flip(x[0], {0, 1}), roll(x[0], 2, 0), pad(x[0], 1, 2, -1, 3)), {a}},
      {OF(cat({x[0], x[1]}), stack({x[1], x[1]}, 1)), {a, reals({3, 4})}},
      {OF(embedding(x[1], x[0])), {a, integers({2, 3}, 0, 6, int32)}},
      {OF(embedding(x[1], x[0], {.padding_idx = 2})),
       {a, Tensor::from<int64_t>({2, 0, 2, 5})},
       {.finite_differences = false}},
      {OF(index_select(x[0], 0, x[1]), index_add(x[0], 0, x[1], x[2])), {a, picks, reals({5, 4})}},
      {OF(gather(x[0], 0, x[1])), {a, index}},
      {OF(scatter_add(x[0], 0, x[1], x[2]), scatter(x[0], 0, x[1], x[2])),
       {a, index, reals({5, 4})}},
      {OF(gather(x[0], 0, x[1]), scatter_add(x[0], 0, x[1], x[0]), scatter(x[0], 0, x[1], 7)),
       {a, integers({2, 3}, 0, 6)}},
      {OF(one_hot(x[0], 6), bincount(x[0]), bincount(x[0], {x[1], 8})), {picks, reals({5})}},
      {OF(matmul(x[0], x[1])), {a, reals({4, 3})}},
      {OF(matmul(x[0], x[1])), {integers({4}, -3, 4), integers({2, 4, 3}, -3, 4)}},
      {OF(matmul(x[0], x[1])), {reals({1, 2, 3}), reals({2, 3, 2})}},
      {OF(linear(x[0], x[1], x[2])), {reals({2, 2, 4}), a, reals({6})}},
      {OF(linear(x[0], x[1])),
       {reals({3, 4}).to(float32), a.to(bfloat16)},
       {.finite_differences = false}},
      {OF(matmul(x[0], x[1]), matmul(x[0], x[0]), linear(x[0], x[1])),
       {reals({4, 4}), reals({4, 4})}},
      {OF(dequantize({x[0], to(x[1], bfloat16)}),
          quantized_linear(to(x[2], float32), {x[0], to(x[1], bfloat16)})),
       {integers({2, 35}, 0, 256, uint8), reals({2, 2}).to(bfloat16), reals({3, 35}).to(float32)},
       {.constants = {1, 2}}},
      {OF(einsum("ii,...i,j->j...", x)), {reals({4, 4}), a, reals({2})}},
      {OF(dropout(x[0], 0.4), randn_like(x[0]), randint_like(x[0], 0, 9), ones_like(x[0])), {a}},
      {OF(bernoulli(x[0]), multinomial(x[0], 2), multinomial(x[0], 5, {.replacement = true})),
       {reals({3, 4}, 0.1, 0.9)}},
  };
}

std::vector<Sample> indexing_samples() {
  using indexing::None;
  using indexing::Slice;
  using enum EmbeddingBagMode;
  const Tensor a = reals({5, 3});
  const Tensor picks = Tensor::from<int64_t>({4, -1, 0, 2});
  const Tensor ids = integers({6}, 0, 5);
  const Tensor offsets = Tensor::from<int64_t>({0, 2, 2, 5});
  const Tensor index = integers({4, 3}, 0, 5);
  const Tensor mask = integers({5, 3}, 0, 2, boolean);
  Tensor with_zeros = reals({4, 3});
  with_zeros.write({Runs::range(1, 3), Runs::range(0, 3)}, Tensor::zeros({2, 3}, float64));
  return {
      {OF(x[0].index({x[1], None, x[1] % 3}), AFTER(y.index_put_({x[1]}, x[2]))),
       {a, picks, reals({4, 3})}},
      {OF(AFTER(y.index_put_({Slice(1, None, 2), 1}, x[2][Slice(1)])),
          index_put(x[0], {x[1]}, x[2], {.accumulate = true})),
       {a, picks, reals({3})}},
      {OF(x[0][x[1]], nonzero(x[1]), masked_scatter(x[0], x[1], x[0]),
          AFTER(y.masked_fill_(x[1], 2))),
       {a, mask}},
      {OF(sort(x[0]).values, unique(x[1], {.return_inverse = true}).inverse), {reals({6}), ids}},
      {OF(searchsorted(x[0], x[1], {.right = true})), {Tensor::from<int64_t>({0, 1, 1, 3}), index}},
      {OF(diagonal(x[0], -1), diag(x[0][0], 1), repeat(x[0], {2, 1, 2})), {a}},
      {OF(scatter_reduce(x[0], 0, x[1], x[2], ReduceOp::max),
          scatter_reduce(x[0], 0, x[1], x[2], ReduceOp::avg, {.include_self = false})),
       {a, index, reals({4, 3})}},
      {OF(scatter_reduce(x[0], 0, x[1] % 2, x[2], ReduceOp::prod)), {a, index, with_zeros}},
      {OF(embedding_bag(x[1], x[0], x[2], {sum, x[3]})), {a, ids, offsets, reals({6})}},
      {OF(embedding_bag(x[1], x[0], {.mode = max}),
          embedding_bag(x[1], x[0], {.padding_idx = 1, .sparse = true})),
       {a, index}},
  };
}

/// The last two inputs are the experts' weights.
DTensor with_capacity(const Tensors& x) {
  const DTensor is_chosen = sum(one_hot(x[1], 3), 2) > 0;
  return detail::experts_with_capacity({x[0], x[1], x[2], x[3], x[4]}, is_chosen, 2);
}

std::vector<Sample> expert_samples() {
  const Tensor gate_up = reals({3, 4, 2});
  const Tensor down = reals({3, 2, 2});
  const CheckRuleOptions on_one_mesh = {.meshes = {{2, 3}}};
  return {
      {OF(grouped_matmul(x[0], x[1], x[2])),
       {reals({5, 3}), reals({4, 3, 2}), Tensor::from<int64_t>({2, 0, 3, 0})}},
      {OF(moe::swiglu_experts(x[0], x[1], x[2], x[3], x[4])),
       {reals({2, 2, 2}), integers({2, 2, 2}, -1, 3), reals({2, 2, 2}), gate_up, down},
       on_one_mesh},
      {OF(with_capacity(x)),
       {reals({2, 3, 2}), Tensor::from<int64_t>({1, 1, 1, 0, 2, 0}, {2, 3, 1}), reals({2, 3, 1}),
        gate_up, down},
       on_one_mesh},
  };
}

std::vector<Sample> field_samples() {
  const CheckRuleOptions on_one_mesh = {.meshes = {{2, 3}}};
  return {
      {OF(conv1d(x[0], x[1], x[2], {.stride = 2, .padding = 2, .groups = 2})),
       {reals({2, 2, 5}), reals({2, 1, 3}), reals({2})},
       on_one_mesh},
      {OF(conv_transpose1d(x[0], x[1], {}, {.stride = 3, .dilation = 2})),
       {reals({1, 2, 3}), reals({2, 2, 2})},
       on_one_mesh},
      {OF(max_pool1d(x[0], 3, {2, 1}), adaptive_avg_pool1d(x[0], 3), interpolate(x[0], 8),
          interpolate(x[0], 3, Interpolation::linear)),
       {reals({1, 2, 5})},
       on_one_mesh},
      {OF(view_as_real(fft::fftn(make_complex(x[0], x[1]))),
          fft::irfft(exp(view_as_complex(x[0])))),
       {reals({3, 2}), reals({3, 2})},
       on_one_mesh},
  };
}

std::vector<Sample> attention_samples() {
  return {
      {OF(attention(x[0], x[1], x[2], {.causal = true})),
       {reals({1, 2, 3, 2}), reals({1, 1, 4, 2}), reals({1, 1, 4, 2})}},
      {OF(attention(x[0], x[1], x[2],
                    {.causal = true, .window = 2, .method = AttentionMethod::ring})),
       {reals({1, 2, 4, 2}), reals({1, 2, 4, 2}), reals({1, 2, 4, 1})}},
      {OF(attention(x[0], x[1], x[1],
                    {.bias = x[2],
                     .mask = x[2] > -1,
                     .alibi_slopes = ones_like(x[3]),
                     .softcap = 1.5,
                     .sinks = x[3]})),
       {reals({2, 2, 2, 2}), reals({2, 1, 3, 2}), reals({2, 2, 3}), reals({2})},
       {.meshes = {{2, 3}}}},
  };
}

TEST_CASE("every op passes the rule checker") {
  // Under a sanitizer all cases would take a quarter of an hour, so its presets ask for a sample.
  const bool is_brief = std::getenv("TESSERA_TEST_BRIEF") != nullptr;
  std::set<std::string> reached;
  for (const auto family :
       {elementwise_samples, reduction_samples, movement_samples, indexing_samples, expert_samples,
        field_samples, attention_samples, math_samples}) {
    for (Sample& sample : family()) {
      INFO(std::string(sample.text));
      sample.options.drawn_cases = seed_count(is_brief ? 3 : 24);
      if (is_brief) sample.options.meshes = {{2, 3}};
      sample.options.second_order = true;
      const RuleReport report = check_rule(sample.function, sample.inputs, sample.options);
      CHECK_MESSAGE(report.passed(), to_string(report));
      reached.insert(report.ops.begin(), report.ops.end());
    }
  }
  if (is_brief) return;
  for (const Op* op : Op::all()) {
    CHECK_MESSAGE(reached.contains(std::string(op->name())), "no sample reaches ", op->name());
  }
}

}  // namespace
}  // namespace tessera::testing
