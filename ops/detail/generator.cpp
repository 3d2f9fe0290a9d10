#include "tessera/ops/detail/generator.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/collectives/detail/collective.h"
#include "tessera/dtensor/detail/tensor_state.h"

namespace tessera::detail {

GeneratorState next_draw(std::string_view op, const DeviceMesh& mesh) {
  RankContext& context = RankContext::current();
  GeneratorState& state = context.generator;
  if (mesh.size() > 1 && shard_device(mesh) != Device::meta) {
    const Scoped<std::string_view> serving(context.current_op, op);
    const auto seed = static_cast<int64_t>(state.seed);
    Collective highest{
        .description = {CollectiveKind::all_reduce, DType::int64, {3}},
        .input = Tensor::from<int64_t>({static_cast<int64_t>(state.draws), seed, ~seed}),
        .result = Tensor::empty({3}, DType::int64),
        .is_control = true};
    highest.description.op = ReduceOp::max;
    const std::vector<int64_t> agreed =
        mesh.communicator().start(std::move(highest)).wait().to_vector<int64_t>();
    if (agreed[1] != ~agreed[2]) {
      fail(
          "{}: the ranks of {} have different seeds, such as {} and {}; give manual_seed the same "
          "on all, since shards differ by themselves",
          op, mesh, static_cast<uint64_t>(~agreed[2]), static_cast<uint64_t>(agreed[1]));
    }
    state.draws = static_cast<uint64_t>(agreed[0]);
  }
  return {state.seed, state.draws++};
}

}  // namespace tessera::detail
