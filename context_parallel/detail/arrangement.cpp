#include "tessera/context_parallel/detail/arrangement.h"

#include "tessera/base/detail/bounded_cache.h"
#include "tessera/context_parallel/detail/pricing.h"
#include "tessera/dtensor/detail/oversight.h"
#include "tessera/ops/detail/support.h"

namespace tessera::detail {
namespace {

constexpr int kSequence = 2;

void check_operands(const Signature& call) {
  const Shape& q = call.shapes[0];
  const Shape& k = call.shapes[1];
  const Shape& v = call.shapes[2];
  if (q.size() != 4 || k.size() != 4 || v.size() != 4 || q[0] != k[0] || q[3] != k[3] ||
      k.slice(0, 3) != v.slice(0, 3)) {
    fail(
        "attention: q {}, k {} and v {} must be [batch, heads, length, depth], with one batch "
        "size, one depth for q and k, and the same heads and length for k and v",
        q, k, v);
  }
  if (k[1] < 1 || q[1] < 1 || q[1] % k[1] != 0) {
    fail("attention: {} query heads are not a multiple of {} key heads", q[1], k[1]);
  }
  if (q[3] < 1) fail("attention: q {} and k {} have no depth", q, k);
  if (!is_floating(call.dtypes[0]) || call.dtypes[1] != call.dtypes[0] ||
      call.dtypes[2] != call.dtypes[0]) {
    fail("attention: q, k and v are {}, {} and {}; convert them to one floating dtype",
         call.dtypes[0], call.dtypes[1], call.dtypes[2]);
  }
}

/// It places the batch and the heads, its factors 0 to 2. A mesh dim that cuts two sequences at
/// once is beyond a rule, so those are left to the methods.
const Op kAttention("attention", [](const Signature& call) {
  check_operands(call);
  const Shape& q = call.shapes[0];
  const Shape& k = call.shapes[1];
  Rule rule;
  const Rule::Factor batch = rule.free(q[0]);
  const Rule::Factor key_head = rule.free(k[1]);
  const Rule::Dim head = Rule::Dim::product({key_head, rule.free(q[1] / k[1])});
  const Rule::Factor queries = rule.whole(q[2]);
  const Rule::Factor keys = rule.whole(k[2]);
  const Rule::Factor depth = rule.whole(q[3]);
  const Rule::Factor value_depth = rule.whole(call.shapes[2][3]);
  rule.operand({batch, head, queries, depth})
      .operand({batch, key_head, keys, depth})
      .operand({batch, key_head, keys, value_depth});
  return rule.result({batch, head, queries, value_depth}, call.dtypes[0])
      .work(4 / static_cast<double>(q[3]));
});

DimLayout outside(const DimLayout& dim, MeshDimSet dims) {
  return dim.keeping(dim.mesh_dims() - dims);
}

/// The sequence of the keys as it lies, or of the values if only theirs is cut.
const DimLayout& stored_keys(const AttentionCall& call) {
  return call.sources[call.sources[1].cut_dims(kSequence).empty() ? 2 : 1].dims()[kSequence];
}

/// Batch and heads as the engine aligns them, and each sequence as it lies along the other mesh
/// dims.
Arrangement at_home(const AttentionCall& call, const Signature& signature) {
  const Shape& mesh = call.sources[0].mesh_shape();
  const Rule rule = kAttention.rule()(signature);
  std::vector<Layout> uncut;
  for (const Layout& source : call.sources) {
    std::vector<DimLayout> dims = source.dims();
    dims[kSequence] = DimLayout(source.shape()[kSequence]);
    uncut.emplace_back(mesh, std::move(dims), source.pending());
  }
  const std::vector<DimLayout> factors =
      propagate(rule, signature, uncut, call.links, call.device, false).factors;
  // The cuts of the queries stay, so that the result follows them.
  const MeshDimSet sequence = call.sources[0].cut_dims(kSequence);

  Arrangement home{outside(factors[0], sequence), outside(factors[1], sequence),
                   outside(factors[2], sequence), call.sources[0].dims()[kSequence], DimLayout()};
  const MeshDimSet taken =
      home.batch.mesh_dims() | home.key_heads.mesh_dims() | home.group.mesh_dims();
  home.keys = outside(stored_keys(call), taken);
  return home;
}

/// Moves the cuts along `dims` from the sequences to the heads. Where there are too few key heads
/// to go round, it cuts their groups, and those ranks then have the same keys.
Arrangement ulysses(Arrangement arrangement, MeshDimSet dims, const Shape& mesh) {
  arrangement.queries = outside(arrangement.queries, dims);
  arrangement.keys = outside(arrangement.keys, dims);
  for (const int dim : dims.list()) {
    Arrangement by_group = arrangement;
    by_group.group = arrangement.group.cut_by(mesh, dim);
    arrangement.key_heads = arrangement.key_heads.cut_by(mesh, dim);
    if (most_heads(by_group, mesh) < most_heads(arrangement, mesh)) arrangement = by_group;
  }
  return arrangement;
}

Arrangement arrange(AttentionMethod method, Arrangement home, const AttentionCall& call) {
  const Shape& mesh = call.sources[0].mesh_shape();
  const MeshDimSet cut = home.queries.mesh_dims() | home.keys.mesh_dims();
  switch (method) {
    case AttentionMethod::all_gather:
      home.keys = DimLayout(home.keys.extent());
      break;
    case AttentionMethod::gather_queries:
      home.keys = stored_keys(call);
      for (DimLayout* dim : {&home.batch, &home.key_heads, &home.group, &home.queries}) {
        *dim = outside(*dim, home.keys.mesh_dims());
      }
      break;
    case AttentionMethod::ulysses:
      return ulysses(home, cut, mesh);
    case AttentionMethod::ulysses_in_ring: {
      const DimLayout& sequence = home.keys.is_cut() ? home.keys : home.queries;
      MeshDimSet innermost;
      for (const DimFactor& factor : sequence.factors()) {
        if (!factor.cuts.empty()) innermost = MeshDimSet::of(factor.cuts.back().mesh_dim);
      }
      return ulysses(home, innermost, mesh);
    }
    default:
      break;
  }
  return home;
}

AttentionMethod cheapest(const AttentionCall& call, const Arrangement& home,
                         int64_t max_gathered_bytes, std::string* explanation) {
  using enum AttentionMethod;
  AttentionMethod best = ring;
  double best_seconds = 0;
  for (const AttentionMethod method :
       {ring, all_gather, gather_queries, ulysses, ulysses_in_ring}) {
    const Arrangement working = arrange(method, home, call);
    const double seconds = attention_seconds(call, working, home);
    const bool fits =
        gathered_bytes(call, working, home) <= static_cast<double>(max_gathered_bytes);
    if (explanation) {
      *explanation +=
          text("    {}: {:.3g} s{}\n", method, seconds, fits ? "" : ", gathers too much");
    }
    if (method == ring || (fits && seconds < best_seconds)) {
      best = method;
      best_seconds = seconds;
    }
  }
  return best;
}

AttentionPlan make_plan(const Operands& operands, const AttentionOptions& options,
                        std::string* explanation) {
  const DeviceMesh& mesh = operands[0]->mesh();
  AttentionCall call{{},
                     operands[0]->dtype(),
                     mesh.links(),
                     mesh.device(),
                     options.causal,
                     options.window.value_or(0)};
  Signature signature{.op = kAttention.name()};
  for (const DTensor* operand : operands) {
    call.sources.push_back(operand->layout());
    signature.shapes.push_back(operand->shape());
    signature.dtypes.push_back(operand->dtype());
  }
  const Arrangement home = at_home(call, signature);
  if (explanation) *explanation += text("attention:\n  given {}\n", join(call.sources));
  AttentionMethod method = options.method;
  // With all keys at hand there is nothing to choose, and every arrangement but Ulysses is `home`.
  if (method == AttentionMethod::automatic) {
    method = stored_keys(call).is_cut()
                 ? cheapest(call, home, options.max_gathered_bytes, explanation)
                 : AttentionMethod::ring;
  }
  const Arrangement working = arrange(method, home, call);
  const int64_t value_depth = signature.shapes[2][3];
  AttentionPlan plan{mesh,
                     working,
                     {},
                     working.query_layout(mesh.shape(), value_depth),
                     home.query_layout(mesh.shape(), value_depth)};
  plan.lse = {mesh.shape(), {plan.computed.dims().begin(), plan.computed.dims().end() - 1}, {}};
  for (int i = 0; i < operands.size(); ++i) {
    const int64_t depth = signature.shapes[i][3];
    const Layout target = i == 0 ? working.query_layout(mesh.shape(), depth)
                                 : working.key_layout(mesh.shape(), depth);
    plan.routes.push_back(find_route(mesh, call.sources[i], mesh, target, call.dtype));
  }
  if (explanation) {
    *explanation +=
        text("  * {}: q {}, k {}\n", stored_keys(call).is_cut() ? to_string(method) : "local",
             plan.routes[0]->target.placements(), plan.routes[1]->target.placements());
  }
  return plan;
}

}  // namespace

Layout Arrangement::query_layout(const Shape& mesh_shape, int64_t depth) const {
  return {mesh_shape, {batch, DimLayout::merge(key_heads, group), queries, DimLayout(depth)}, {}};
}

Layout Arrangement::key_layout(const Shape& mesh_shape, int64_t depth) const {
  return {mesh_shape, {batch, key_heads, keys, DimLayout(depth)}, {}};
}

std::shared_ptr<const AttentionPlan> plan_attention(const DTensor& q, const DTensor& k,
                                                    const DTensor& v,
                                                    const AttentionOptions& options) {
  RankContext& context = RankContext::current();
  const Oversight& oversight = context.state<Oversight>();
  const Operands operands = {q, k, v};
  CacheKey key = {key_of(&MeshState::of(q.mesh())), cost_model_version()};
  key.append(Attributes{attribute(options.method), options.causal, options.window.value_or(0),
                        options.max_gathered_bytes});
  for (const DTensor* operand : operands) {
    key.append(
        CacheKey{key_of(operand->layout().identity()), static_cast<uint64_t>(operand->dtype())});
  }
  const auto make = [&] { return make_plan(operands, options, oversight.explanation); };
  auto plan = oversight.explanation ? std::make_shared<const AttentionPlan>(make())
                                    : context.state<BoundedCache<AttentionPlan>>().get(key, make);
  if (oversight.strict) refuse_communication(kAttention.name(), plan->routes);

  return plan;
}

}  // namespace tessera::detail
