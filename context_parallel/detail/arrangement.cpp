#include "tessera/context_parallel/detail/arrangement.h"

#include "tessera/context_parallel/detail/pricing.h"
#include "tessera/ops/detail/support.h"

namespace tessera::detail {
namespace {

constexpr int kSequence = 2;

/// The index structure of a call. It places the batch and the heads, its factors 0 to 2. A mesh dim
/// that cuts two sequences at once is beyond a rule, so those are left to the methods.
struct Terms {
  Terms(Rule& rule, const Signature& call, Extras extras) {
    const Shape& shape = call.shapes[0];
    const int64_t key_heads = call.shapes[1][1];
    // The gradient of a bias may lack them.
    const Rule::Factor batch = rule.reduced(shape[0]);
    const Rule::Factor key_head = rule.reduced(key_heads);
    const Rule::Dim head = Rule::Dim::product({key_head, rule.reduced(shape[1] / key_heads)});
    const Rule::Factor queries = rule.whole(shape[2]);
    const Rule::Factor keys = rule.whole(call.shapes[1][2]);
    sequences = {queries, keys};
    const Rule::Factor depth = rule.whole(shape[3]);
    const Rule::Factor value_depth = rule.whole(call.shapes[2][3]);
    operands = {{batch, head, queries, depth},
                {batch, key_head, keys, depth},
                {batch, key_head, keys, value_depth}};
    out = {batch, head, queries, value_depth};
    lse = {batch, head, queries};
    for (const Extra extra : extras.list()) {
      using enum Extra;
      const Shape& own = call.shapes[operands.size()];
      operands.push_back(extra == bias || extra == mask
                             ? rule.broadcast({batch, head, queries, keys}, own)
                         : extra == slopes || extra == sinks       ? Rule::Term{head}
                         : extra == documents || extra == key_mask ? Rule::Term{batch, keys}
                         : extra == draw                           ? Rule::Term{rule.whole(own[0])}
                         : extra == lse                            ? this->lse
                                                                   : this->out);
    }
    for (const Rule::Term& term : operands) rule.operand(term);
    rule.work(4 / static_cast<double>(shape[3]));
  }

  std::vector<Rule::Term> operands;
  Rule::Term out;
  Rule::Term lse;
  Dims sequences;
};

DimLayout outside(const DimLayout& dim, MeshDimSet dims) {
  return dim.keeping(dim.mesh_dims() - dims);
}

/// The sequence of the keys as it lies, or of the values if only theirs is cut.
const DimLayout& stored_keys(const AttentionCall& call) {
  return call.sources[call.sources[1].cut_dims(kSequence).empty() ? 2 : 1].dims()[kSequence];
}

/// Batch and heads as the engine aligns them, and each sequence as it lies along the other mesh
/// dims.
Arrangement at_home(const AttentionCall& call, Signature signature) {
  const Shape& mesh = call.sources[0].mesh_shape();
  signature.shapes.resize(call.sources.size());
  Rule rule;
  const Terms terms(rule, signature, Extras());
  rule.result(terms.out, call.dtype);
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

AttentionCall call_of(const Signature& signature, const std::vector<Layout>& sources,
                      const DeviceMesh& mesh) {
  const AttentionSettings settings = AttentionSettings::of(signature);
  AttentionCall call{{sources.begin(), sources.begin() + 3},
                     signature.dtypes[0],
                     mesh.links(),
                     mesh.device(),
                     settings.causal,
                     settings.window};
  for (const Extra matrix : {Extra::bias, Extra::mask}) {
    const int position = settings.extras.position(matrix);
    if (settings.extras.has(matrix)) {
      call.matrices.push_back({sources[position], signature.dtypes[position]});
    }
  }
  return call;
}

Layout without_last_dim(const Layout& layout) {
  return {layout.mesh_shape(), {layout.dims().begin(), layout.dims().end() - 1}, {}};
}

Layout layout_of(Extra extra, const Shape& shape, const Arrangement& working,
                 const Layout& computed) {
  const Shape& mesh = computed.mesh_shape();
  switch (extra) {
    case Extra::bias:
    case Extra::mask:
      return working.matrix_layout(mesh, shape);
    case Extra::slopes:
    case Extra::sinks:
      return {mesh, {computed.dims()[1]}, {}};
    case Extra::documents:
    case Extra::key_mask:
      // They are gathered along the sequence.
      return {mesh, {working.batch, DimLayout(shape[1])}, {}};
    case Extra::draw:
      return Layout::replicated(shape, mesh);
    case Extra::lse:
      return without_last_dim(computed);
    default:
      return computed;
  }
}

/// The layouts of all operands in `working`, as yet without results.
Candidate lay_out(const Signature& call, const Arrangement& working, const DeviceMesh& mesh) {
  const Shape& sizes = mesh.shape();
  const Layout computed = working.query_layout(sizes, call.shapes[2][3]);
  Candidate chosen{.operands = {working.query_layout(sizes, call.shapes[0][3]),
                                working.key_layout(sizes, call.shapes[1][3]),
                                working.key_layout(sizes, call.shapes[2][3])}};
  for (const Extra extra : AttentionSettings::of(call).extras.list()) {
    chosen.operands.push_back(
        layout_of(extra, call.shapes[chosen.operands.size()], working, computed));
  }
  chosen.schedule =
      std::make_shared<const AttentionSchedule>(AttentionSchedule{mesh, working, computed});
  return chosen;
}

}  // namespace

bool is_on_gpus(const DeviceMesh& mesh) {
  const Kernels* counted = mesh.device() == Device::meta ? meta_kernels() : nullptr;
  return mesh.device() == Device::cuda ||
         (counted && is_half(counted->operand_type(DType::bfloat16)));
}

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

Layout Arrangement::query_layout(const Shape& mesh_shape, int64_t depth) const {
  return {mesh_shape, {batch, DimLayout::merge(key_heads, group), queries, DimLayout(depth)}, {}};
}

Layout Arrangement::key_layout(const Shape& mesh_shape, int64_t depth) const {
  return {mesh_shape, {batch, key_heads, keys, DimLayout(depth)}, {}};
}

Layout Arrangement::matrix_layout(const Shape& mesh_shape, const Shape& shape) const {
  std::vector<DimLayout> dims = {batch, DimLayout::merge(key_heads, group), queries,
                                 has_all_columns() ? DimLayout(keys.extent()) : keys};
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] != dims[dim].extent()) dims[dim] = DimLayout(1);
  }
  return {mesh_shape, std::move(dims), {}};
}

Rule attention_rule(const Signature& call) {
  const AttentionSettings settings = AttentionSettings::of(call);
  Rule rule;
  const Terms terms(rule, call, settings.extras);
  return rule.cuts_together({terms.sequences, settings.causal})
      .result(terms.out, call.dtypes[0])
      .result(terms.out, settings.kept_dtype)
      .result(terms.lse, compute_type(call.dtypes[0]));
}

Rule attention_backward_rule(const Signature& call) {
  const AttentionSettings settings = AttentionSettings::of(call);
  Rule rule;
  const Terms terms(rule, call, settings.extras);
  for (int i = 0; i < 3; ++i) rule.result(terms.operands[i], settings.kept_dtype);
  for (const Extra extra : settings.gradients.list()) {
    rule.result(terms.operands[settings.extras.position(extra)], compute_type(call.dtypes[0]));
  }
  return rule;
}

Candidate plan_attention(const Signature& signature, const std::vector<Layout>& sources,
                         const DeviceMesh& mesh, std::string* explanation) {
  const AttentionCall call = call_of(signature, sources, mesh);
  const Arrangement home = at_home(call, signature);
  if (explanation) *explanation += text("attention:\n  given {}\n", join(call.sources));
  const AttentionSettings settings = AttentionSettings::of(signature);
  AttentionMethod method = settings.method;
  // With all keys at hand there is nothing to choose, and every arrangement but Ulysses is `home`.
  if (method == AttentionMethod::automatic) {
    method = stored_keys(call).is_cut()
                 ? cheapest(call, home, settings.max_gathered_bytes, explanation)
                 : AttentionMethod::ring;
  }
  const Arrangement working = arrange(method, home, call);
  Candidate chosen = lay_out(signature, working, mesh);
  const int64_t value_depth = signature.shapes[2][3];
  const Layout computed = working.query_layout(mesh.shape(), value_depth);
  chosen.results = {home.query_layout(mesh.shape(), value_depth), computed,
                    without_last_dim(computed)};
  chosen.strict_operands = call.sources.size() + call.matrices.size();
  for (size_t i = 0; i < chosen.strict_operands; ++i) {
    chosen.communicates |=
        direct_plan(sources[i], chosen.operands[i], signature.dtypes[i], call.links).communicates();
  }
  if (explanation) {
    *explanation +=
        text("  * {}: q {}, k {}\n", stored_keys(call).is_cut() ? to_string(method) : "local",
             chosen.operands[0].placements(), chosen.operands[1].placements());
  }
  return chosen;
}

// The operands were saved as the forward pass had arranged them, so here they are at home.
Candidate plan_attention_backward(const Signature& signature, const std::vector<Layout>& sources,
                                  const DeviceMesh& mesh, std::string* /*explanation*/) {
  const Arrangement working = at_home(call_of(signature, sources, mesh), signature);
  Candidate chosen = lay_out(signature, working, mesh);
  chosen.results = {chosen.operands[0].with_pending({working.merged_dims()}),
                    chosen.operands[1].with_pending({working.summed_dims()}),
                    chosen.operands[2].with_pending({working.summed_dims()})};
  const AttentionSettings settings = AttentionSettings::of(signature);
  for (const Extra extra : settings.gradients.list()) {
    const Layout& layout = chosen.operands[settings.extras.position(extra)];
    // Ranks that differ only in their keys have the same merged results, and so the same sinks'
    // terms.
    const MeshDimSet alike = extra == Extra::sinks ? working.merged_dims() : MeshDimSet();
    chosen.results.push_back(
        layout.with_pending({working.mesh_dims() - layout.cut_dims() - alike}));
  }
  chosen.strict_operands = 0;
  return chosen;
}

}  // namespace tessera::detail
