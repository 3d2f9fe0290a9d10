#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/mapped_shards.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/dtensor/local_values.h"

namespace tessera {
using detail::fail;
namespace {

/// Every replica would get the whole gradient, and a collective's gradient would add those up.
void refuse_replicas_in(const Communicator& group, const DeviceMesh& mesh, size_t result,
                        const Placements& placements) {
  for (int dim = 0; dim < mesh.ndim() && mesh.is_member(); ++dim) {
    if (dim < std::ssize(placements) && !placements[dim].is_replicate()) continue;
    const auto is_in_group = [&](int rank) { return std::ranges::count(group.ranks(), rank) > 0; };
    if (std::ranges::count_if(mesh.communicator(MeshDimSet::of(dim)).ranks(), is_in_group) < 2)
      continue;
    fail(
        "local_map: result {} is replicated along mesh dim {}, along which a collective ran, so "
        "its gradient would count once for each rank; place it as Partial(ReduceOp::avg), or "
        "detach it",
        result, dim);
  }
}

}  // namespace

std::vector<DTensor> local_map(const LocalFunction& function, const std::vector<DTensor>& inputs,
                               const LocalMapOptions& options) {
  detail::refuse_capture("local_map", "local values depend on the layout; define an op instead");
  if (inputs.empty()) fail("local_map: there are no inputs to take the mesh from; use from_local");
  if (options.inputs.size() > inputs.size() || options.input_grads.size() > inputs.size()) {
    fail("local_map: placements for {} inputs and {} gradients, but there are {} inputs",
         options.inputs.size(), options.input_grads.size(), inputs.size());
  }
  const DeviceMesh& mesh = inputs[0].mesh();
  std::vector<DTensor> shards;
  RankContext& context = RankContext::current();
  detail::Ties ties;
  detail::MappedShards mapped{.seedings = context.seedings, .ties = &ties};
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].mesh() != mesh) {
      fail("local_map: input {} is on {}, but input 0 on {}", i, inputs[i].mesh(), mesh);
    }
    const bool moves = i < options.inputs.size() && !options.inputs[i].empty();
    const DTensor placed = moves ? inputs[i].redistribute(options.inputs[i]) : inputs[i];
    shards.push_back(
        placed.to_local(i < options.input_grads.size() ? options.input_grads[i] : Placements()));
    ties.add(shards.back());
    if (shards.back().shape() != placed.shape()) mapped.shapes.push_back(shards.back().shape());
  }
  const detail::Scoped inside(context.state<detail::MappedShards>(), std::move(mapped));
  std::vector<DTensor> results = function(shards);
  if (results.size() != options.results.size()) {
    fail("local_map: the function returned {} tensors, but there are placements for {}",
         results.size(), options.results.size());
  }
  const std::vector<Communicator>& groups = context.state<detail::MappedShards>().groups;
  for (size_t i = 0; i < results.size(); ++i) {
    if (is_grad_enabled() && results[i].needs_grad()) {
      for (const Communicator& group : groups)
        refuse_replicas_in(group, mesh, i, options.results[i]);
    }
    FromLocalOptions known;
    if (i < options.result_shapes.size()) known.shape = options.result_shapes[i];
    results[i] = from_local(ties.tie(results[i]), mesh, options.results[i], known);
  }
  return results;
}

}  // namespace tessera
