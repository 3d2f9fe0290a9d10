#include "tessera/moe/routing.h"

#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/composition.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/ties.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/moe/detail/routing_table.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/detail/support.h"

namespace tessera::moe {
namespace {

using namespace detail;

struct RoutedMesh {
  DeviceMesh mesh;
  ExpertLayouts layouts;
  RoutingTable table;
  /// Where the rank's local values live.
  DeviceMesh own;

  DTensor as_local(const Tensor& x) const {
    DTensor y = wrap(x, own, Layout::replicated(x.shape(), own.shape()));
    // A draw for it would depend on the mesh.
    state_of(y).provenance.part_since_seeding = RankContext::current().seedings;
    return y;
  }
};

struct Transport {
  std::shared_ptr<const RoutedMesh> routed;
  /// A token has a number for each of its picks, and not a row for them all.
  bool by_pick = false;

  void describe(AttributeWriter& /*writer*/) const {}
};

DTensor combine_rows(const DTensor& rows, const Transport& transport);

const BuiltIn<Transport> kDispatch(
    {.name = "dispatch",
     .gradient = [](const OpBackward& backward, const Transport& a) -> Gradients {
       return {combine_rows(backward.grad(), a)};
     },
     .uses = uses_nothing(),
     .composition = [](const Tensors& operands, const Transport& a) -> Tensors {
       const auto& [mesh, layouts, table, own] = *a.routed;
       const DTensor x = lifted(operands[0], mesh);
       const Tensor arrived =
           table.send(operand_shard("dispatch", x, layouts.of_tokens(x.size(-1)))).wait();
       return {
           a.routed->as_local(a.by_pick ? table.picks_to_rows(arrived) : table.spread(arrived))};
     }},
    {.always_runs = true});

const BuiltIn<Transport> kCombine(
    {.name = "combine",
     .gradient = [](const OpBackward& backward, const Transport& a) -> Gradients {
       return {kDispatch({backward.grad()}, a)};
     },
     .uses = uses_nothing(),
     .composition = [](const Tensors& operands, const Transport& a) -> Tensors {
       const auto& [mesh, layouts, table, own] = *a.routed;
       const Tensor& rows = state_of(operands[0]).shard;
       const Tensor sums = table.send_back(a.by_pick ? table.rows_to_picks(rows) : table.sum(rows));
       const Layout layout = layouts.of_token_terms(sums.size(1));
       return {wrap(sums.reshape(shard_shape(mesh, layout)), mesh, layout)};
     }},
    {.always_runs = true});

DTensor combine_rows(const DTensor& rows, const Transport& transport) {
  return kCombine({rows}, transport);
}

RoutedMesh route(const DTensor& chosen, const DTensor& experts) {
  refuse_capture("Routing", "its rows depend on values; use moe::swiglu_experts");
  require_indices("Routing", chosen);
  if (chosen.ndim() == 0 || experts.ndim() == 0) {
    fail("Routing: the shapes are {} and {}; they must be [..., k] and [experts, ...]",
         chosen.shape(), experts.shape());
  }
  const DeviceMesh mesh = require_common_mesh("Routing", chosen.mesh(), experts.mesh());
  const DTensor picks = lifted(chosen, mesh);
  const ExpertLayouts layouts(picks.layout(), lifted(like(experts), mesh).layout().dims()[0]);
  const Tensor shard = operand_shard("Routing", picks, layouts.of_tokens(picks.size(-1)));
  const PassingThrough uncounted(mesh);
  return {mesh, layouts, RoutingTable("Routing", shard, mesh, layouts),
          like(picks).to_local().mesh()};
}

}  // namespace

struct Routing::State {
  std::shared_ptr<const RoutedMesh> routed;
  Shape chosen_shape;
  Ties ties = {};

  /// Ties the local value `x` to the results of `combine`.
  DTensor handed_out(const DTensor& x) {
    ties.add(x);
    return x;
  }
};

Routing::Routing(const DTensor& chosen, const DTensor& experts)
    : state_(std::make_shared<State>(
          State{std::make_shared<const RoutedMesh>(route(chosen, experts)), chosen.shape()})) {}

const std::vector<int64_t>& Routing::host_sizes() const { return state_->routed->table.sizes(); }

DTensor Routing::sizes() const {
  const RoutedMesh& routed = *state_->routed;
  return routed.as_local(Tensor::from(host_sizes()).to(shard_device(routed.own)));
}

DTensor Routing::local_experts(const DTensor& weights) const {
  const auto& [mesh, layouts, table, own] = *state_->routed;
  if (weights.ndim() == 0 || weights.size(0) != layouts.experts.extent()) {
    fail("local_experts: the weights have the shape {}, but the routing has {} experts along dim 0",
         weights.shape(), layouts.experts.extent());
  }
  std::vector<DimLayout> rest;
  for (int dim = 1; dim < weights.ndim(); ++dim) rest.emplace_back(weights.size(dim));
  return state_->handed_out(lifted(weights, mesh)
                                .redistribute(mesh, layouts.of_experts(rest))
                                .to_local(layouts.of_expert_terms(rest).placements()));
}

DTensor dispatch(const DTensor& x, const Routing& routing) {
  const Composition steps("dispatch");
  Routing::State& state = *routing.state_;
  require_floating("dispatch", x);
  if (x.ndim() != state.chosen_shape.size() ||
      with_extent(state.chosen_shape, x.ndim() - 1, x.size(-1)) != x.shape()) {
    fail(
        "dispatch: the tokens have the shape {} and their choices {}; only the last dims may "
        "differ",
        x.shape(), state.chosen_shape);
  }
  if (require_common_mesh("dispatch", x.mesh(), state.routed->mesh) != state.routed->mesh) {
    fail(
        "dispatch: the tokens are on {}, but the routing only on {}; compute the choices on the "
        "tokens' mesh",
        x.mesh(), state.routed->mesh);
  }
  return state.handed_out(kDispatch({lifted(x, state.routed->mesh)}, {state.routed}));
}

DTensor combine(const DTensor& rows, const Routing& routing, const DTensor& weights) {
  const Composition steps("combine");
  const Routing::State& state = *routing.state_;
  require_floating("combine", rows);
  const int64_t count = state.routed->table.rows();
  if (rows.mesh().size() != 1 || rows.ndim() != 2 || rows.size(0) != count) {
    fail(
        "combine: it got the shape {} on {}, but needs the local value [{}, width], as dispatch "
        "gave",
        rows.shape(), rows.mesh(), count);
  }
  const DTensor tied = state.ties.tie(rows);
  if (!weights.defined()) return combine_rows(tied, {state.routed});
  require_floating("combine", weights);
  if (weights.shape() != state.chosen_shape) {
    fail("combine: the weights have the shape {}; they must have that of the choices, {}",
         weights.shape(), state.chosen_shape);
  }
  const DTensor factors = kDispatch({lifted(weights, state.routed->mesh)}, {state.routed, true});
  return combine_rows(as_type(tied * factors, rows.dtype()), {state.routed});
}

}  // namespace tessera::moe
