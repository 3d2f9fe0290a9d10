#include "tessera/context_parallel/attention.h"

#include <cmath>
#include <limits>

#include "tessera/base/detail/names.h"
#include "tessera/context_parallel/detail/composed_gradient.h"
#include "tessera/context_parallel/detail/local_attention.h"
#include "tessera/dtensor/detail/op_plan.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/mesh/detail/mesh_state.h"
#include "tessera/ops/detail/generator.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/shapes.h"

namespace tessera {
namespace {

using namespace detail;

constexpr std::string_view kAttentionName = "attention";
constexpr std::array<std::string_view, 6> kMethodNames = {
    "auto", "ring", "all_gather", "ulysses", "ulysses_in_ring", "gather_queries"};

void check_options(const AttentionOptions& options) {
  if (options.window && (*options.window < 1 || !options.causal)) {
    fail("attention: the window is {}{}; it must be 1 or more, with causal set", *options.window,
         options.causal ? "" : " without causal");
  }
  if (!(options.dropout >= 0 && options.dropout <= 1)) {
    fail("attention: dropout is {}; it must be from 0 to 1", options.dropout);
  }
  if (options.scale && !std::isfinite(*options.scale)) {
    fail("attention: the scale is {}; it must be finite", *options.scale);
  }
  // Kernels divide by it in float32.
  using Limits = std::numeric_limits<float>;
  if (options.softcap &&
      !(*options.softcap >= Limits::min() && *options.softcap <= Limits::max())) {
    fail(
        "attention: softcap is {}; give a number above 0 that float32 holds, or leave it out for "
        "no cap",
        *options.softcap);
  }
}

void check_masks(const Shape& q, const Shape& k, const AttentionOptions& options) {
  const Shape rows = {k[0], k[2]};
  const DTensor& documents = options.documents;
  const DTensor& key_mask = options.key_mask;
  if (documents.defined() && (documents.shape() != rows || is_floating(documents.dtype()))) {
    fail("attention: documents is {}{}, but k {} calls for integer ids of shape {}",
         documents.dtype(), documents.shape(), k, rows);
  }
  if (documents.defined() && q[2] > k[2]) {
    fail("attention: with {} queries on {} keys, the first queries are in no document", q[2], k[2]);
  }
  if (key_mask.defined() && (key_mask.shape() != rows || key_mask.dtype() != DType::boolean)) {
    fail("attention: key_mask is {}{}, but k {} calls for bool{}", key_mask.dtype(),
         key_mask.shape(), k, rows);
  }
}

void check_broadcasts(std::string_view name, const Shape& shape, const Shape& scores) {
  bool fits = shape.size() <= scores.size();
  for (int i = 1; fits && i <= shape.size(); ++i) {
    const int64_t extent = shape[shape.size() - i];
    fits = extent == 1 || extent == scores[scores.size() - i];
  }
  if (fits) return;
  fail(
      "attention: the {} {} does not broadcast to [batch, heads, queries, keys], which is {}; give "
      "it an extent of 1 in each dim that shares it, as in [batch, 1, 1, keys]",
      name, shape, scores);
}

void check_changes(const Shape& q, const Shape& k, const AttentionOptions& options) {
  const Shape scores = {q[0], q[1], q[2], k[2]};
  if (const DTensor& bias = options.bias; bias.defined()) {
    if (!is_floating(bias.dtype())) {
      fail("attention: the bias is {}{}; convert it to a floating dtype, or pass bools as mask",
           bias.dtype(), bias.shape());
    }
    check_broadcasts("bias", bias.shape(), scores);
  }
  if (const DTensor& mask = options.mask; mask.defined()) {
    if (mask.dtype() != DType::boolean) {
      fail(
          "attention: the mask is {}{}; give bools that are true where a key may be seen, or pass "
          "numbers to add as bias",
          mask.dtype(), mask.shape());
    }
    check_broadcasts("mask", mask.shape(), scores);
  }
  for (const auto& [name, x] :
       {std::pair{"alibi_slopes", &options.alibi_slopes}, {"sinks", &options.sinks}}) {
    if (x->defined() && (x->shape() != Shape{q[1]} || !is_floating(x->dtype()))) {
      fail("attention: {} is {}{}, but q {} calls for a floating [{}], with one for each head",
           name, x->dtype(), x->shape(), q, q[1]);
    }
  }
}

DTensor with_four_dims(DTensor matrix) {
  while (matrix.defined() && matrix.ndim() < 4) matrix = unsqueeze(matrix, 0);
  return matrix;
}

OpShards attention_backward_kernel(const Call& call, const AttentionSettings& settings) {
  std::vector<Tensor> gradients =
      LocalAttention(call, settings)
          .backward(call[0], {call[1], call[2]},
                    {settings.find(Extra::out, call), settings.find(Extra::lse, call)},
                    settings.find(Extra::grad, call));
  for (int i = 0; i < call.results(); ++i) gradients[i] = gradients[i].to(call.dtype(i));
  return gradients;
}

const BuiltIn<AttentionSettings> kAttentionBackward({.name = "attention_backward",
                                                     .rule = attention_backward_rule,
                                                     .kernel = attention_backward_kernel,
                                                     .composition = compose_attention_backward},
                                                    {.planner = plan_attention_backward});

OpShards attention_kernel(const Call& call, const AttentionSettings& settings) {
  const auto [out, lse] = LocalAttention(call, settings).forward(call[0], {call[1], call[2]});
  const Tensor rounded = out.to(call.dtype());
  const DTensor computed = wrap(rounded, call.plan().mesh, call.layout(1));
  return {shard_in(kAttentionName, computed, call.layout()),
          (is_half(call.dtype(1)) ? rounded : out).to(call.dtype(1)), lse};
}

Gradients attention_gradient(const OpBackward& backward, AttentionSettings settings) {
  const auto needs = [&](Extra extra) {
    return settings.extras.has(extra) && backward.needs(settings.extras.position(extra));
  };
  if (needs(Extra::slopes)) {
    fail(
        "attention: alibi_slopes has no gradient; detach it, or learn the slopes by passing "
        "-slopes * distances as bias");
  }
  Tensors operands;
  for (int i = 0; i < backward.operands(); ++i) operands.push_back(backward.operand(i));
  operands.insert(operands.end(), {backward.result(1), backward.result(2), backward.grad()});
  for (const Extra extra : {Extra::out, Extra::lse, Extra::grad}) settings.extras.add(extra);
  for (const Extra extra : {Extra::bias, Extra::sinks}) {
    if (needs(extra)) settings.gradients.add(extra);
  }
  const Tensors results = kAttentionBackward.apply(operands, settings);
  Gradients gradients(backward.operands());
  std::copy_n(results.begin(), 3, gradients.begin());
  for (const Extra extra : settings.gradients.list()) {
    gradients[settings.extras.position(extra)] = results[settings.gradients.position(extra)];
  }
  // The gradient of an operand that had to move goes back now, before any rounding: after it, it
  // would need an all-reduce in place of a reduce-scatter.
  for (int i = 0; i < std::ssize(gradients); ++i) {
    if (!backward.needs(i)) continue;
    const DTensor model = backward.like(i);
    if (gradients[i].layout().dims() != model.layout().dims())
      gradients[i] = laid_out_like(kAttentionName, gradients[i], model);
  }
  return gradients;
}

const BuiltIn<AttentionSettings> kAttention(
    {.name = kAttentionName,
     .rule = attention_rule,
     .kernel = attention_kernel,
     .gradient = attention_gradient,
     .uses = {{.operands = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}, .results = {1, 2}}}},
    {.planner = plan_attention, .saves_moved_operands = true});

}  // namespace

std::string_view to_string(AttentionMethod method) {
  return kMethodNames.at(static_cast<size_t>(method));
}

AttentionMethod parse_attention_method(std::string_view name) {
  return parse_name<AttentionMethod>("attention method", name, kMethodNames);
}

DTensor attention(const DTensor& q, const DTensor& k, const DTensor& v,
                  const AttentionOptions& options) {
  if (!q.defined() || !k.defined() || !v.defined()) fail("attention: q, k or v is undefined");
  check_options(options);
  check_operands(
      {kAttentionName, {q.shape(), k.shape(), v.shape()}, {q.dtype(), k.dtype(), v.dtype()}, {}});
  check_masks(q.shape(), k.shape(), options);
  check_changes(q.shape(), k.shape(), options);
  Operands operands = {q, k, v};
  Extras extras;
  const auto add_extra = [&](Extra extra, const DTensor& x) {
    if (!x.defined()) return;
    extras.add(extra);
    operands.push_back(&x);
  };
  const DTensor bias = with_four_dims(options.bias);
  const DTensor mask = with_four_dims(options.mask);
  add_extra(Extra::bias, bias);
  add_extra(Extra::mask, mask);
  add_extra(Extra::slopes, options.alibi_slopes);
  add_extra(Extra::sinks, options.sinks);
  add_extra(Extra::documents, options.documents);
  add_extra(Extra::key_mask, options.key_mask);
  DTensor draw;
  if (options.dropout > 0) {
    check_is_whole(kAttentionName, q);
    DeviceMesh mesh = q.mesh();
    for (const DTensor* x : operands) mesh = require_common_mesh(kAttentionName, mesh, x->mesh());
    draw = next_draw(kAttentionName, like(mesh, grid_of(mesh).scalar_layout));
    add_extra(Extra::draw, draw);
  }
  return kAttention(
      operands,
      {options.method, options.causal, options.window.value_or(0), options.max_gathered_bytes,
       is_on_gpus(q.mesh()) ? q.dtype() : compute_type(q.dtype()), extras, Extras(),
       options.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3)))), options.dropout,
       options.softcap.value_or(0)});
}

}  // namespace tessera
