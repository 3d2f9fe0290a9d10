#include "tessera/context_parallel/detail/arrangement.h"

#include "tessera/context_parallel/detail/pricing.h"
#include "tessera/ops/detail/support.h"

namespace tessera::detail {
namespace {

constexpr int kSequence = 2;
/// Among the attributes.
constexpr int kKeptDType = 4;

/// The index structure of a call. It places the batch and the heads, its factors 0 to 2. A mesh dim
/// that cuts two sequences at once is beyond a rule, so those are left to the methods.
struct Terms {
  Terms(Rule& rule, const Signature& call) {
    const Shape& shape = call.shapes[0];
    const int64_t key_heads = call.shapes[1][1];
    const Rule::Factor batch = rule.free(shape[0]);
    const Rule::Factor key_head = rule.free(key_heads);
    const Rule::Dim head = Rule::Dim::product({key_head, rule.reduced(shape[1] / key_heads)});
    const Rule::Factor queries = rule.whole(shape[2]);
    const Rule::Factor keys = rule.whole(call.shapes[1][2]);
    const Rule::Factor depth = rule.whole(shape[3]);
    const Rule::Factor value_depth = rule.whole(call.shapes[2][3]);
    operands = {{batch, head, queries, depth},
                {batch, key_head, keys, depth},
                {batch, key_head, keys, value_depth}};
    out = {batch, head, queries, value_depth};
    lse = {batch, head, queries};
    for (const Rule::Term& term : operands) rule.operand(term);
    // The others are told apart by their numbers of dims.
    for (size_t i = operands.size(); i < call.shapes.size(); ++i) {
      const Rule::Term others[] = {{}, {batch, keys}, lse, out};
      const Shape& own = call.shapes[i];
      rule.operand(own.size() == 1 ? Rule::Term{rule.whole(own[0])} : others[own.size() - 1]);
    }
    rule.work(4 / static_cast<double>(shape[3]));
  }

  std::vector<Rule::Term> operands;
  Rule::Term out;
  Rule::Term lse;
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
  const Terms terms(rule, signature);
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
  return {
      {sources.begin(), sources.begin() + 3}, signature.dtypes[0],    mesh.links(), mesh.device(),
      signature.attributes[1] != 0,           signature.attributes[2]};
}

Layout without_last_dim(const Layout& layout) {
  return {layout.mesh_shape(), {layout.dims().begin(), layout.dims().end() - 1}, {}};
}

/// The layouts of all operands in `working`, as yet without results.
Candidate lay_out(const Signature& call, const Arrangement& working, const DeviceMesh& mesh) {
  const Shape& sizes = mesh.shape();
  const Layout computed = working.query_layout(sizes, call.shapes[2][3]);
  Candidate chosen{.operands = {working.query_layout(sizes, call.shapes[0][3]),
                                working.key_layout(sizes, call.shapes[1][3]),
                                working.key_layout(sizes, call.shapes[2][3])}};
  for (size_t i = chosen.operands.size(); i < call.shapes.size(); ++i) {
    const Shape& own = call.shapes[i];
    // Masks are gathered along the sequence.
    chosen.operands.push_back(own.size() == 1 ? Layout::replicated(own, sizes)
                              : own.size() == 2
                                  ? Layout(sizes, {working.batch, DimLayout(own[1])}, {})
                              : own.size() == 3 ? without_last_dim(computed)
                                                : computed);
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

Rule attention_rule(const Signature& call) {
  Rule rule;
  const Terms terms(rule, call);
  return rule.result(terms.out, call.dtypes[0])
      .result(terms.out, attribute_as<DType>(call, kKeptDType))
      .result(terms.lse, compute_type(call.dtypes[0]));
}

Rule attention_backward_rule(const Signature& call) {
  Rule rule;
  const Terms terms(rule, call);
  for (const Rule::Term& term : terms.operands)
    rule.result(term, attribute_as<DType>(call, kKeptDType));
  return rule;
}

Candidate plan_attention(const Signature& signature, const std::vector<Layout>& sources,
                         const DeviceMesh& mesh, std::string* explanation) {
  const AttentionCall call = call_of(signature, sources, mesh);
  const Arrangement home = at_home(call, signature);
  if (explanation) *explanation += text("attention:\n  given {}\n", join(call.sources));
  auto method = attribute_as<AttentionMethod>(signature, 0);
  // With all keys at hand there is nothing to choose, and every arrangement but Ulysses is `home`.
  if (method == AttentionMethod::automatic) {
    method = stored_keys(call).is_cut() ? cheapest(call, home, signature.attributes[3], explanation)
                                        : AttentionMethod::ring;
  }
  const Arrangement working = arrange(method, home, call);
  Candidate chosen = lay_out(signature, working, mesh);
  const int64_t value_depth = signature.shapes[2][3];
  const Layout computed = working.query_layout(mesh.shape(), value_depth);
  chosen.results = {home.query_layout(mesh.shape(), value_depth), computed,
                    without_last_dim(computed)};
  chosen.strict_operands = call.sources.size();
  for (size_t i = 0; i < call.sources.size(); ++i) {
    chosen.communicates |=
        direct_plan(sources[i], chosen.operands[i], call.dtype, call.links).communicates();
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
  chosen.strict_operands = 0;
  return chosen;
}

}  // namespace tessera::detail
