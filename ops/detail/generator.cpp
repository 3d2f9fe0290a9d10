#include "tessera/ops/detail/generator.h"

#include "tessera/base/detail/format.h"
#include "tessera/collectives/detail/control.h"
#include "tessera/dtensor/detail/mapped_shards.h"
#include "tessera/dtensor/detail/tensor_state.h"

namespace tessera::detail {

namespace {

[[noreturn]] void refuse_part(std::string_view op, const Shape& shape) {
  fail(
      "{}: this draw of shape {} is for one rank's part of a cut tensor, so all parts would get "
      "the "
      "same numbers; draw for the DTensor outside local_map or before to_local, or call "
      "manual_seed "
      "here to give each rank numbers of its own",
      op, shape);
}

}  // namespace

void check_is_whole(std::string_view op, const DTensor& x) {
  if (state_of(x).provenance.part_since_seeding == RankContext::current().seedings) {
    refuse_part(op, x.shape());
  }
}

void check_is_whole(std::string_view op, const Shape& shape, const DeviceMesh& mesh) {
  RankContext& context = RankContext::current();
  const MappedShards& mapped = context.state<MappedShards>();
  if (mesh.size() > 1 || mapped.seedings != context.seedings) return;
  for (const auto& [dim, extent] : mapped.parts) {
    if (dim < shape.size() && shape[dim] == extent) refuse_part(op, shape);
  }
}

GeneratorState next_draw(std::string_view op, const DeviceMesh& mesh) {
  GeneratorState& state = RankContext::current().generator;
  if (mesh.size() > 1 && shard_device(mesh) != Device::meta) {
    const auto seed = static_cast<int64_t>(state.seed);
    const auto draws = static_cast<int64_t>(state.draws);
    // The greatest complement is that of the least number.
    const std::vector<int64_t> agreed =
        reduce_numbers(op, mesh.communicator(), {draws, seed, ~seed, ~draws}, ReduceOp::max);
    if (agreed[1] != ~agreed[2]) {
      fail(
          "{}: the ranks of {} have different seeds, such as {} and {}; give manual_seed the same "
          "on all, since shards differ by themselves",
          op, mesh, static_cast<uint64_t>(~agreed[2]), static_cast<uint64_t>(agreed[1]));
    }
    if (agreed[0] != ~agreed[3] && mesh.size() < mesh.root().size()) {
      fail(
          "{}: ranks of the slice {} have made {} and {} draws, and the other slices of {} cannot "
          "know that; first draw once on that root, or restore generator_state() after a draw that "
          "only some ranks make",
          op, mesh, ~agreed[3], agreed[0], mesh.root());
    }
    state.draws = static_cast<uint64_t>(agreed[0]);
  }
  return {state.seed, state.draws++};
}

}  // namespace tessera::detail
