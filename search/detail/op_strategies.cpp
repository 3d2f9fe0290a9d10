#include "tessera/search/detail/op_strategies.h"

#include <set>

#include "tessera/autograd/detail/pass.h"
#include "tessera/base/detail/held_bytes.h"
#include "tessera/base/error.h"
#include "tessera/dtensor/detail/offers.h"
#include "tessera/ops/unary.h"
#include "tessera/search/detail/saved_tensors.h"

namespace tessera::detail {
namespace {

/// What one mesh dim does. Without factors or a permission, its ranks repeat the work.
struct MeshDimUse {
  /// The first is cut along `axis`, and any others along their first.
  Dims factors = {};
  int axis = 0;
  int permission = -1;
};

/// Calls `visit(factors, uses)` for each way to give every mesh dim one of `uses`, or none, that
/// leaves no rank without indices. `factors` are the layouts of the `structures`.
template <class Visit>
void for_each_assignment(const DimStructures& axes, const std::vector<int>& structures,
                         std::vector<MeshDimUse> uses, const Shape& mesh, const Visit& visit) {
  uses.insert(uses.begin(), MeshDimUse());
  Shape counts;
  for (const int64_t size : mesh) counts.push_back(size > 1 ? std::ssize(uses) : 1);
  Coordinate choice = origin(counts);
  do {
    std::vector<std::vector<MeshDimSet>> cuts;
    cuts.reserve(structures.size());
    for (const int structure : structures) cuts.emplace_back(axes.count(structure));
    std::vector<MeshDimUse> chosen;
    for (int dim = 0; dim < mesh.size(); ++dim) {
      const MeshDimUse& use = chosen.emplace_back(uses[choice[dim]]);
      for (const int factor : use.factors)
        cuts[factor][factor == use.factors[0] ? use.axis : 0] |= MeshDimSet::of(dim);
    }
    std::vector<DimLayout> factors;
    for (size_t i = 0; i < structures.size(); ++i) {
      if (const std::optional<DimLayout>& layout = axes.lay_out(structures[i], cuts[i]))
        factors.push_back(*layout);
    }
    if (factors.size() == structures.size()) visit(factors, chosen);
  } while (advance(choice, counts));
}

void add_cuts(std::vector<MeshDimUse>& uses, const Dims& factors, const DimStructures& axes,
              const std::vector<int>& structures) {
  if (std::ranges::any_of(factors, [&](int i) { return axes.count(structures[i]) == 0; })) return;
  for (int axis = 0; axis < axes.count(structures[factors[0]]); ++axis)
    uses.push_back({factors, axis});
}

/// A plan can only cut what is in a tensor that it places.
bool is_in_placed_operand(const StepGraph::Call& call, Rule::Factor factor) {
  for (size_t i = 0; i < call.operands.size(); ++i) {
    for (const Rule::Dim& dim : call.rule.operands()[i]) {
      if (dim.factors.contains(factor) && !call.operands[i].constant.defined()) return true;
    }
  }
  return false;
}

/// A dim that a factor slides over lies in chunks, as its neighbours in the graph have it.
Layout operand_layout(const Rule::Term& term, const std::vector<DimLayout>& factors,
                      const Shape& mesh, MeshDimSet pending) {
  std::vector<DimLayout> dims = lay_out_term(term, factors, mesh);
  for (size_t i = 0; i < dims.size(); ++i) {
    if (term[i].reach)
      dims[i] = DimLayout(dims[i].extent()).cut_by(mesh, factors[term[i].factors[0]].mesh_dims());
  }
  return {mesh, std::move(dims), {pending}};
}

struct PeakBytes final : HeldBytesSink {
  void on_change(int64_t /*added_bytes*/) override { peak = std::max(peak, held_bytes()); }

  int64_t peak = 0;
};

DTensor empty_on(const DeviceMesh& mesh, const Layout& layout, DType dtype) {
  return wrap(Tensor::empty(shard_shape(mesh, layout), dtype, Device::meta), mesh, layout);
}

}  // namespace

std::vector<Layout> layouts_of_value(const StepGraph& graph, const DimStructures& axes, int value,
                                     const Shape& mesh_shape) {
  std::vector<int> structures;
  std::vector<MeshDimUse> uses;
  for (int dim = 0; dim < graph.values[value].shape.size(); ++dim) {
    structures.push_back(axes.of_dim(value, dim));
    add_cuts(uses, {dim}, axes, structures);
  }
  std::vector<Layout> layouts;
  for_each_assignment(axes, structures, uses, mesh_shape,
                      [&](const std::vector<DimLayout>& dims, const std::vector<MeshDimUse>&) {
                        layouts.emplace_back(mesh_shape, dims, Pending());
                      });
  return layouts;
}

std::vector<Layout> with_any_sums(const Layout& layout) {
  std::vector<Layout> all = {layout.reduced()};
  const Shape& mesh = layout.mesh_shape();
  for (const int dim : (MeshDimSet::all(mesh.size()) - layout.cut_dims()).list()) {
    for (size_t i = 0, count = all.size(); mesh[dim] > 1 && i < count; ++i)
      all.push_back(layout.with_pending({all[i].pending().dims | MeshDimSet::of(dim)}));
  }
  return all;
}

OpStrategies::OpStrategies(const StepGraph& graph, const DimStructures& axes,
                           const Hardware& hardware, const DeviceMesh& mesh, Prices& prices)
    : graph_(graph),
      axes_(axes),
      mesh_(mesh),
      prices_(prices),
      clock_(hardware, mesh.ranks()[0]),
      permissions_(graph.nodes.size()) {
  choose_permissions();
}

/// Carrying a sum pays only on the way to an op that leaves less to reduce, or to the step's end.
void OpStrategies::choose_permissions() {
  std::vector<bool> may_be_pending(graph_.values.size());
  for (size_t number = 0; number < graph_.nodes.size(); ++number) {
    const StepGraph::Node& node = graph_.nodes[number];
    if (node.call < 0) continue;
    const Rule& rule = graph_.call_of(node).rule;
    const auto has_terms = [&](int i) {
      return node.operands[i] >= 0 && may_be_pending[node.operands[i]];
    };
    for (int i = 0; i < std::ssize(rule.permissions()); ++i) {
      const Rule::Permission& permission = rule.permissions()[i];
      if (permission.op != ReduceOp::sum || permission.guard == Rule::Guard::strict_only) continue;
      if (permission.guard == Rule::Guard::first_pending
              ? has_terms(permission.operands[0])
              : std::ranges::all_of(permission.operands, has_terms)) {
        permissions_[number].push_back(i);
      }
    }
    const bool reduces =
        std::ranges::count(rule.factors(), Rule::Role::reduced, &Rule::FactorInfo::role) > 0;
    for (const int result : node.results)
      may_be_pending[result] = reduces || !permissions_[number].empty();
  }
  for (size_t number = graph_.nodes.size(); number-- > 0;) {
    const StepGraph::Node& node = graph_.nodes[number];
    std::erase_if(permissions_[number], [&](int permission) {
      const StepGraph::Call& call = graph_.call_of(node);
      const StepGraph::Value& result = graph_.values[node.results[0]];
      int64_t terms = 0;
      for (const int i : call.rule.permissions()[permission].operands)
        terms += node.operands[i] >= 0 && may_be_pending[node.operands[i]]
                     ? numel(call.operands[i].shape)
                     : 0;
      return terms <= numel(result.shape) &&
             std::ranges::any_of(
                 result.uses, [&](StepGraph::Use use) { return permissions_[use.node].empty(); });
    });
  }
}

OpStrategies::Key OpStrategies::key_of(int number) const {
  const StepGraph::Node& node = graph_.nodes[number];
  Key key{node.call, {}, permissions_[number], {}};
  for (int factor = 0; factor < std::ssize(graph_.call_of(node).rule.factors()); ++factor)
    key.structures.push_back(axes_.of_factor(number, factor));
  const auto is_used = [&](int value) { return !graph_.values[value].uses.empty(); };
  for (int i = 0; i < std::ssize(node.results); ++i) {
    const StepGraph::Value& value = graph_.values[node.results[i]];
    // Backward starts from a result that nothing uses.
    if (value.needs_grad && !value.is_weight_view &&
        (is_used(node.results[i]) || (i == 0 && std::ranges::none_of(node.results, is_used)))) {
      key.differentiated.push_back(i);
    }
  }
  return key;
}

std::vector<std::vector<Layout>> OpStrategies::operand_layouts(const Key& key) const {
  const StepGraph::Call& call = graph_.calls[key.call];
  const Rule& rule = call.rule;
  const AnyOp::Parts& parts = call.op->parts();
  const bool composes = parts.has_composition && parts.rule && !parts.traits.planner;
  std::vector<MeshDimUse> uses;
  for (int factor = 0; factor < std::ssize(rule.factors()); ++factor) {
    if ((composes || rule.factors()[factor].role != Rule::Role::whole) &&
        is_in_placed_operand(call, factor))
      add_cuts(uses, {factor}, axes_, key.structures);
  }
  for (const Rule::JointCut& cut : rule.joint_cuts())
    add_cuts(uses, cut.factors, axes_, key.structures);
  for (const int permission : key.permissions) uses.push_back({.permission = permission});

  std::vector<std::vector<Layout>> all;
  std::set<std::vector<const void*>> seen;
  const auto add = [&](const std::vector<DimLayout>& factors,
                       const std::vector<MeshDimUse>& chosen) {
    std::vector<Layout> layouts;
    std::vector<const void*> identities;
    for (int i = 0; i < std::ssize(call.operands); ++i) {
      MeshDimSet pending;
      for (int dim = 0; dim < std::ssize(chosen); ++dim) {
        if (chosen[dim].permission < 0) continue;
        const Rule::Permission& permission = rule.permissions()[chosen[dim].permission];
        const bool is_first = permission.operands[0] == i;
        if (permission.guard == Rule::Guard::first_pending ? is_first
                                                           : permission.operands.contains(i))
          pending |= MeshDimSet::of(dim);
      }
      const DTensor& constant = call.operands[i].constant;
      layouts.push_back(constant.defined()
                            ? constant.layout()
                            : operand_layout(rule.operands()[i], factors, mesh_.shape(), pending));
      identities.push_back(layouts.back().identity());
    }
    if (seen.insert(identities).second) all.push_back(std::move(layouts));
  };
  for_each_assignment(axes_, key.structures, uses, mesh_.shape(), add);
  return all;
}

Strategy OpStrategies::measure(const Key& key, const std::vector<Layout>& layouts) {
  const StepGraph::Call& call = graph_.calls[key.call];
  Strategy strategy;
  std::vector<DTensor> leaves;
  std::vector<DTensor> operands;
  for (size_t i = 0; i < layouts.size(); ++i) {
    const StepGraph::Call::Operand& operand = call.operands[i];
    const bool is_constant = operand.constant.defined();
    // As under mixed precision, a weight's gradient goes on to a wide leaf without being rounded.
    const bool is_cast = operand.is_weight && operand.needs_grad;
    DTensor& leaf = leaves.emplace_back(
        is_constant
            ? operand.constant.detach()
            : empty_on(mesh_, layouts[i], is_cast ? compute_type(operand.dtype) : operand.dtype));
    if (operand.needs_grad) leaf.requires_grad();
    operands.push_back(is_cast ? to(leaf, operand.dtype) : leaf);
    strategy.operands.push_back({is_constant ? nullptr : &prices_.know(layouts[i])});
  }

  std::vector<DTensor> results;
  PeakBytes working;
  const double start = clock_.now();
  const double waited = clock_.waited();
  {
    SavedTensors saved;
    const Scoped saving(RankContext::current().state<Recording>().saver, saved.saver());
    call.op->apply(operands, call.attributes.get(), &results);
    for (const std::vector<DTensor>* tensors : {&operands, &results}) {
      for (const DTensor& x : *tensors) saved.take(x);
    }
    strategy.saved_bytes = static_cast<double>(saved.bytes_left());
  }
  strategy.forward_seconds = clock_.now() - start;

  std::vector<Pass::Output> outputs;
  for (const DTensor& y : results) strategy.results.push_back({&prices_.know(y.layout())});
  for (const int i : key.differentiated) {
    if (!results[i].needs_grad()) continue;
    strategy.results[i].gradient = &prices_.know(results[i].layout().reduced());
    outputs.push_back({state_of(results[i]).history,
                       empty_on(mesh_, results[i].layout().reduced(), results[i].dtype())});
  }
  results.clear();
  if (!outputs.empty()) Pass(std::move(outputs), {.reduce_gradients = false}).run_to_leaves();
  strategy.working_bytes = static_cast<double>(working.peak);
  strategy.waiting_seconds = clock_.waited() - waited;
  strategy.backward_seconds = clock_.now() - start - strategy.forward_seconds;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!call.operands[i].needs_grad || strategy.operands[i].value == nullptr) continue;
    const Node& leaf = *state_of(leaves[i]).history.node;
    if (leaf.grad.defined()) strategy.operands[i].gradient = &prices_.know(leaf.grad.layout());
    strategy.operands[i].needs_leaf = leaf.rows && call.operands[i].is_weight;
  }
  return strategy;
}

const Strategies& OpStrategies::of(int node) {
  const auto [known, is_new] = known_.try_emplace(key_of(node));
  Strategies& strategies = known->second;
  if (!is_new) return strategies;
  const std::vector<std::vector<Layout>> all = operand_layouts(known->first);
  for (const std::vector<Layout>& layouts : all) {
    try {
      Strategy strategy = measure(known->first, layouts);
      const auto is_balanced = [](const Port& port) {
        return !port.value || port.value->is_balanced;
      };
      if (strategies.empty() || (std::ranges::all_of(strategy.operands, is_balanced) &&
                                 std::ranges::all_of(strategy.results, is_balanced)))
        strategies.push_back(std::move(strategy));
    } catch (const Error&) {
      // The first has replicas, with which the step has just run.
      if (strategies.empty()) throw;
    }
  }
  return strategies;
}

}  // namespace tessera::detail
