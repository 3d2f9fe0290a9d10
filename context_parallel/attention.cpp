#include "tessera/context_parallel/attention.h"

#include <cmath>

#include "tessera/base/detail/events.h"
#include "tessera/base/detail/names.h"
#include "tessera/context_parallel/detail/local_attention.h"
#include "tessera/dtensor/detail/oversight.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/mesh/detail/common_mesh.h"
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

/// Moves tensors on slices of one root to the mesh that has the dims of all, which costs nothing.
void lift_to_one_mesh(std::initializer_list<DTensor*> tensors) {
  DeviceMesh common = (*tensors.begin())->mesh();
  for (const DTensor* x : tensors) {
    if (x->defined()) common = require_common_mesh(kName, common, x->mesh());
  }
  for (DTensor* x : tensors) {
    if (x->defined() && x->mesh() != common) {
      *x = x->redistribute(common, lift(x->layout(), x->mesh(), common));
    }
  }
}

Tensor working_shard(const DTensor& x, const std::shared_ptr<const Route>& route) {
  return route->source == route->target ? state_of(x).shard : shard_in(kName, x, route);
}

/// A gradient in the working layout. If its operand had to move there, it moves back now, while it
/// is wide: rounded first, it would need an all-reduce in place of a reduce-scatter.
DTensor gradient_of(const Route& route, const Tensor& shard, MeshDimSet pending) {
  const DeviceMesh& mesh = route.target_mesh;
  const DTensor grad = wrap(shard, mesh, route.target.with_pending({pending}));
  return route.source.dims() == route.target.dims()
             ? grad
             : moved(kName, grad, mesh, route.source.reduced());
}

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
  for (const DTensor& x : {q, k, v, options.documents, options.key_mask}) {
    if (x.defined()) RankContext::current().state<Recording>().check_unchanged(kName, state_of(x));
  }
  std::vector<DTensor> operands = {q, k, v};
  AttentionOptions lifted = options;
  lift_to_one_mesh({&operands[0], &operands[1], &operands[2], &lifted.documents, &lifted.key_mask});
  std::vector<DTensor> sources = operands;
  // Where reducing is an error, a total that is at hand does instead.
  for (DTensor& x : sources) {
    if (const DTensor* total = is_strict() ? remembered_total(x) : nullptr) x = DTensor(*total);
  }
  const std::shared_ptr<const AttentionPlan> plan =
      plan_attention(sources[0], sources[1], sources[2], options);
  check_masks(q.shape(), k.shape(), options);
  const OpScope traced(kName, plan->mesh.is_member());

  if (options.dropout > 0) check_is_whole(kName, q);
  const auto local = std::make_shared<const LocalAttention>(plan, lifted);
  const Tensor queries = working_shard(sources[0], plan->routes[0]);
  const KeysAndValues own{working_shard(sources[1], plan->routes[1]),
                          working_shard(sources[2], plan->routes[2])};
  const LocalAttention::Result result = local->forward(queries, own);
  DTensor y = moved(kName, wrap(result.out.to(q.dtype()), plan->mesh, plan->computed), plan->mesh,
                    plan->returned);
  state_of(y).provenance.part_since_seeding = state_of(q).provenance.part_since_seeding;
  if (should_record(operands)) {
    std::vector<SavedTensor> saved;
    const Tensor* shards[] = {&queries, &own.k, &own.v};
    for (size_t i = 0; i < operands.size(); ++i) {
      saved.emplace_back(wrap(*shards[i], plan->mesh, plan->routes[i]->target));
    }
    saved.emplace_back(wrap(result.out, plan->mesh, plan->computed));
    saved.emplace_back(wrap(result.lse, plan->mesh, plan->lse));
    record(kName, {y}, operands, [local, saved](const Backward& backward) {
      const AttentionPlan& plan = local->plan();
      const OpScope traced("attention_backward", plan.mesh.is_member());
      const auto kept = [&](size_t i, const Layout& layout) {
        return shard_in(kName, saved[i].get(), layout);
      };
      const auto operand = [&](size_t i) { return kept(i, plan.routes[i]->target); };
      const Tensor q_shard = operand(0);
      const KeysAndValues block{operand(1), operand(2)};
      const LocalAttention::Result merged{kept(3, plan.computed), kept(4, plan.lse)};
      const std::vector<Tensor> grads =
          local->backward(q_shard, block, merged, shard_in(kName, backward.grad(), plan.computed));
      Gradients gradients(grads.size());
      for (size_t i = 0; i < grads.size(); ++i) {
        if (backward.needs[i]) {
          gradients[i] =
              gradient_of(*plan.routes[i], grads[i],
                          i == 0 ? plan.working.merged_dims() : plan.working.summed_dims());
        }
      }
      return gradients;
    });
  }
  return y;
}

}  // namespace tessera
