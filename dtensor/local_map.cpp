#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/dtensor/detail/mapped_shards.h"
#include "tessera/dtensor/local_values.h"
#include "tessera/dtensor/recording.h"

namespace tessera {
namespace {

using detail::fail;

/// `result`, recorded as depending on all `inputs`. A rank whose function ignores one of them must
/// still take part in the collectives of its gradient.
DTensor tied(const DTensor& result, const std::vector<DTensor>& inputs) {
  Operands operands(inputs);
  operands.push_back(&result);
  if (!should_record(operands)) return result;
  DTensor copy = result.detach();
  record("local_map", {copy}, operands, [](const Backward& backward) {
    Gradients gradients(backward.needs.size());
    gradients.back() = backward.grad();
    return gradients;
  });
  return copy;
}

}  // namespace

std::vector<DTensor> local_map(const LocalFunction& function, const std::vector<DTensor>& inputs,
                               const LocalMapOptions& options) {
  if (inputs.empty()) fail("local_map: there are no inputs to take the mesh from; use from_local");
  if (options.inputs.size() > inputs.size() || options.input_grads.size() > inputs.size()) {
    fail("local_map: placements for {} inputs and {} gradients, but there are {} inputs",
         options.inputs.size(), options.input_grads.size(), inputs.size());
  }
  const DeviceMesh& mesh = inputs[0].mesh();
  std::vector<DTensor> shards;
  RankContext& context = RankContext::current();
  detail::MappedShards mapped{.seedings = context.seedings};
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].mesh() != mesh) {
      fail("local_map: input {} is on {}, but input 0 on {}", i, inputs[i].mesh(), mesh);
    }
    const bool moves = i < options.inputs.size() && !options.inputs[i].empty();
    const DTensor placed = moves ? inputs[i].redistribute(options.inputs[i]) : inputs[i];
    shards.push_back(
        placed.to_local(i < options.input_grads.size() ? options.input_grads[i] : Placements()));
    for (int dim = 0; dim < placed.ndim(); ++dim) {
      const int64_t held = shards.back().shape()[dim];
      if (held != placed.shape()[dim]) mapped.parts.emplace_back(dim, held);
    }
  }
  const detail::Scoped inside(context.state<detail::MappedShards>(), std::move(mapped));
  std::vector<DTensor> results = function(shards);
  if (results.size() != options.results.size()) {
    fail("local_map: the function returned {} tensors, but there are placements for {}",
         results.size(), options.results.size());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    FromLocalOptions known;
    if (i < options.result_shapes.size()) known.shape = options.result_shapes[i];
    results[i] = from_local(tied(results[i], shards), mesh, options.results[i], known);
  }
  return results;
}

}  // namespace tessera
