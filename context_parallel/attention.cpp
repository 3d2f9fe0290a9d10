#include "tessera/context_parallel/attention.h"

#include <cmath>

#include "tessera/base/detail/names.h"
#include "tessera/context_parallel/detail/composed_gradient.h"
#include "tessera/context_parallel/detail/local_attention.h"
#include "tessera/dtensor/detail/op_plan.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/mesh/detail/mesh_state.h"
#include "tessera/ops/detail/generator.h"
#include "tessera/ops/detail/support.h"

namespace tessera {
namespace {

using namespace detail;

constexpr std::string_view kName = "attention";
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

const BuiltIn<AttentionSettings> kAttentionBackward(
    {.name = "attention_backward",
     .rule = attention_backward_rule,
     .kernel =
         [](const Call& call, const AttentionSettings& settings) {
           const int result = settings.result();
           std::vector<Tensor> gradients =
               LocalAttention(call, settings)
                   .backward(call[0], {call[1], call[2]}, {call[result], call[result + 1]},
                             call[result + 2]);
           for (Tensor& gradient : gradients) gradient = gradient.to(call.dtype());
           return gradients;
         },
     .composition = compose_attention_backward},
    {.planner = plan_attention_backward});

OpShards attention_kernel(const Call& call, const AttentionSettings& settings) {
  const auto [out, lse] = LocalAttention(call, settings).forward(call[0], {call[1], call[2]});
  const Tensor rounded = out.to(call.dtype());
  const DTensor computed = wrap(rounded, call.plan().mesh, call.layout(1));
  return {shard_in(kName, computed, call.layout()),
          (is_half(call.dtype(1)) ? rounded : out).to(call.dtype(1)), lse};
}

Gradients attention_gradient(const OpBackward& backward, const AttentionSettings& settings) {
  Tensors operands;
  for (int i = 0; i < backward.operands(); ++i) operands.push_back(backward.operand(i));
  operands.insert(operands.end(), {backward.result(1), backward.result(2), backward.grad()});
  Gradients gradients = kAttentionBackward.apply(operands, settings);
  // The gradient of an operand that had to move goes back now, before any rounding: after it, it
  // would need an all-reduce in place of a reduce-scatter.
  for (int i = 0; i < std::ssize(gradients); ++i) {
    if (!backward.needs(i)) continue;
    const DTensor model = backward.like(i);
    if (gradients[i].layout().dims() != model.layout().dims())
      gradients[i] = laid_out_like(kName, gradients[i], model);
  }
  gradients.resize(backward.operands());
  return gradients;
}

const BuiltIn<AttentionSettings> kAttention(
    {.name = kName,
     .rule = attention_rule,
     .kernel = attention_kernel,
     .gradient = attention_gradient,
     .uses = {{.operands = {0, 1, 2, 3, 4, 5}, .results = {1, 2}}}},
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
  check_operands({kName, {q.shape(), k.shape(), v.shape()}, {q.dtype(), k.dtype(), v.dtype()}, {}});
  check_masks(q.shape(), k.shape(), options);
  Operands operands = {q, k, v};
  for (const DTensor* mask : {&options.documents, &options.key_mask}) {
    if (mask->defined()) operands.push_back(mask);
  }
  DTensor draw;
  if (options.dropout > 0) {
    check_is_whole(kName, q);
    DeviceMesh mesh = q.mesh();
    for (const DTensor* x : operands) mesh = require_common_mesh(kName, mesh, x->mesh());
    draw = next_draw(kName, like(mesh, grid_of(mesh).scalar_layout));
    operands.push_back(&draw);
  }
  return kAttention(
      operands,
      {options.method, options.causal, options.window.value_or(0), options.max_gathered_bytes,
       is_on_gpus(q.mesh()) ? q.dtype() : compute_type(q.dtype()), options.documents.defined(),
       options.key_mask.defined(),
       options.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3)))), options.dropout});
}

}  // namespace tessera
