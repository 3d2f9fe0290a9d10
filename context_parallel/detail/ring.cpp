#include "tessera/context_parallel/detail/ring.h"

#include "tessera/mesh/detail/mesh_state.h"
#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail {

std::vector<Coordinate> Ring::members_of(const AttentionSchedule& schedule) {
  std::vector<Coordinate> members;
  for_each_along(schedule.mesh.shape(), schedule.working.ring_dims(), grid_of(schedule.mesh).at,
                 [&](const Coordinate& at) { members.push_back(at); });
  return members;
}

KeysAndValues Ring::part_of(const KeysAndValues& block, const Runs& positions) {
  const auto part = [&](const Tensor& x) {
    Selection selection = select_all(x.shape());
    selection[kKeys] = positions;
    return x.select(selection);
  };
  return {part(block.k), part(block.v)};
}

void Ring::add_at(const KeysAndValues& total, const Runs& positions, const KeysAndValues& terms) {
  for (const auto part : {&KeysAndValues::k, &KeysAndValues::v}) {
    int64_t first = 0;
    for (const Run run : positions) {
      const Tensor from =
          (terms.*part).narrow(kKeys, std::exchange(first, first + run.size()), run.size());
      const Tensor to = (total.*part).narrow(kKeys, run.begin, run.size());
      const Tensor sum = local::map(MapOp::add, to.dtype(), {&to, &from});
      if (const auto* device = kernels(sum)) device->copy(sum, to);
    }
  }
}

}  // namespace tessera::detail
