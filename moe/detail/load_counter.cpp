#include "tessera/moe/detail/load_counter.h"

#include "tessera/collectives/detail/trial_world.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/ops/detail/support.h"

namespace tessera::detail {
namespace {

struct Counting {
  std::shared_ptr<LoadCounter> counter;

  void describe(AttributeWriter& /*writer*/) const {}
};

const BuiltIn<Counting> kCountPicks({.name = "count_picks",
                                     .composition = [](const Tensors& x, const Counting& a) {
                                       a.counter->add(x[0]);
                                       return x;
                                     }});

}  // namespace

void LoadCounter::add(const DTensor& picks) {
  if (trial_world()) return;
  const DeviceMesh& mesh = picks.mesh();
  if (Staging::current().running && is_on_all_stages(mesh)) {
    fail(
        "Mixture: it is on several stages, so run_pipeline would count its load once for each call "
        "of its function; place it in one stage");
  }
  const DeviceMesh& whole = whole_mesh_of(mesh);
  if (whole_ != whole) {
    term_ = {};
    has_lost_picks_ = has_lost_picks_ || has_picks_;
  }
  has_picks_ = true;
  whole_ = whole;
  if (!mesh.is_member()) return;
  const Pending& pending = picks.layout().pending();
  const Pending summed = pending.op == ReduceOp::sum ? pending : Pending();
  const Tensor own = shard_in("Mixture", picks,
                              Layout::replicated(picks.shape(), mesh.shape()).with_pending(summed));
  const MeshDimSet replicas = MeshDimSet::all(mesh.ndim()) - summed.dims;
  if (position_along(mesh.shape(), replicas, mesh.coordinate()) != 0) return;
  term_ = term_.defined() ? local::map(MapOp::add, DType::int64, {&term_, &own}) : own;
}

DTensor LoadCounter::take(int64_t experts, const DeviceMesh& fallback) {
  has_picks_ = false;
  if (std::exchange(has_lost_picks_, false)) {
    term_ = {};
    fail(
        "take_loads: a layer has run on {} and on another mesh since the last call; take the loads "
        "in between",
        *whole_);
  }
  const DeviceMesh mesh = whole_.value_or(whole_mesh_of(fallback));
  if (!term_.defined()) term_ = Tensor::zeros({experts}, DType::int64, shard_device(mesh));
  const Layout terms({experts}, mesh.shape(), Placements(mesh.ndim(), Partial()));
  return moved("take_loads", wrap(std::exchange(term_, {}), mesh, terms), mesh, terms.reduced());
}

void count_picks(const std::shared_ptr<LoadCounter>& counter, const DTensor& picks) {
  kCountPicks({picks}, {counter});
}

}  // namespace tessera::detail
