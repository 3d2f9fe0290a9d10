// Running a route.

#include "tessera/base/detail/events.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/collectives/detail/backend.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/scaled.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail {
namespace {

using Kind = RedistributionStep::Kind;

Tensor make_partial(const Route::Step& step, const Tensor& shard) {
  if (!step.holds_identity && !step.padded) return scaled(shard, step.scale);
  const Scalar identity = local::identity(step.op, shard.dtype());
  if (step.holds_identity) {
    return Tensor::full({}, identity, shard.dtype(), shard.device()).expand(step.shape);
  }
  Tensor term = Tensor::full(step.shape, identity, shard.dtype(), shard.device());
  copy_region(Region(scaled(shard, step.scale)), Region(term, *step.padded));
  return term;
}

CollectiveKind collective_kind(Kind kind) {
  switch (kind) {
    case Kind::all_reduce:
      return CollectiveKind::all_reduce;
    case Kind::reduce_scatter:
      return CollectiveKind::reduce_scatter;
    case Kind::all_gather:
      return CollectiveKind::all_gather;
    default:
      return CollectiveKind::all_to_all;
  }
}

Collective collective_of(const Route::Step& step, const Tensor& shard, Device device,
                         uint64_t digest) {
  Collective collective{.description = {collective_kind(step.kind), shard.dtype(),
                                        step.global_shape, step.digest + digest},
                        .result = Tensor::empty(step.shape, shard.dtype(), device)};
  collective.description.op = step.op;
  if (step.kind == Kind::all_reduce) collective.input = shard;
  for (const auto& [peer, positions] : step.sends) {
    collective.sends.push_back({peer, {shard, positions}});
  }
  for (const auto& [peer, positions] : step.receives) {
    collective.receives.push_back({peer, {collective.result, positions}});
  }
  return collective;
}

/// What `reduction` would leave on this rank, if `x` remembers it.
Tensor remembered_part(const DTensor& x, const Route::Reduction& reduction) {
  if (const DTensor* total = remembered_total(x)) {
    const Tensor& shard = state_of(*total).shard;
    return reduction.is_total ? shard : shard.select(reduction.positions);
  }
  const DTensor& share = state_of(x).reduced;
  const bool fits =
      share.defined() && share.mesh() == reduction.mesh && share.layout() == reduction.layout;
  return fits ? state_of(share).shard : Tensor();
}

void remember(const DTensor& x, const Route::Reduction& reduction, const Tensor& shard) {
  if (reduction.is_total) {
    state_of(x).reduced = wrap(shard, x.mesh(), x.layout().reduced());
  } else if (reduction.steps > 0) {
    state_of(x).reduced = wrap(shard, reduction.mesh, reduction.layout);
  }
}

/// Tells whoever watches that the collectives in its scope are this route's.
class TracedScope {
 public:
  TracedScope(std::string_view op, const Route& route, uint64_t& number) {
    if (!is_watched() || route.steps.empty()) return;
    if (number == 0) number = next_event_number();
    std::string to = to_string(route.target.placements());
    if (route.source_mesh != route.target_mesh) to += text(" on {}", route.target_mesh);
    emit(&EventSink::on_redistribution, {number, op, to_string(route.source), to});
  }
  TracedScope(const TracedScope&) = delete;
  TracedScope& operator=(const TracedScope&) = delete;
  ~TracedScope() { emit(&EventSink::on_redistribution_pause); }
};

}  // namespace

Redistribution::Redistribution(std::string_view op, std::shared_ptr<const Route> route,
                               const DTensor& x, bool remembers)
    : op_(op), route_(std::move(route)) {
  const TensorState& state = state_of(x);
  digest_ = state.provenance.reduced_layouts;
  // Ranks of another slice or mesh may have come to their tensor in another way.
  const bool stays = state.mesh == route_->source_mesh && state.mesh == route_->target_mesh;
  digested_steps_ = stays ? route_->steps.size() : route_->reduction ? route_->reduction->steps : 0;
  if (const std::optional<Route::Reduction>& reduction = route_->reduction) {
    if (const Tensor known = remembered_part(x, *reduction); known.defined()) {
      next_ = reduction->steps;
      run_from(known);
      return;
    }
    if (remembers) remembering_ = x;
  }
  run_from(state.shard);
}

void Redistribution::run_from(Tensor shard) {
  const Scoped<std::string_view> serving(RankContext::current().current_op, op_);
  const TracedScope traced(op_, *route_, event_number_);
  while (true) {
    if (const auto& reduction = route_->reduction;
        reduction && next_ == reduction->steps && remembering_.defined()) {
      remember(std::exchange(remembering_, {}), *reduction, shard);
    }
    if (next_ == route_->steps.size()) break;
    const Route::Step& step = route_->steps[next_];
    if (step.group) return start_collective(shard);
    shard = step.kind == Kind::slice ? shard.select(step.kept) : make_partial(step, shard);
    // What the last collective brought may no longer be needed.
    work_ = Work();
    ++next_;
  }
  arriving_ = std::move(shard);
  arrived_ = true;
}

void Redistribution::start_collective(const Tensor& shard, const Work* after,
                                      std::vector<Copy>* copies) {
  const Route::Step& step = route_->steps[next_++];
  if (const Staging& staging = Staging::current(); staging.running) {
    staging.check_group(op_, *step.group);
  }
  Collective collective = collective_of(step, shard, route_->target_mesh.device(),
                                        next_ <= digested_steps_ ? digest_ : 0);
  collective.after = after;
  if (copies != nullptr) collective.copies = std::move(*copies);
  if (next_ < route_->steps.size()) arriving_ = collective.result;
  work_ = step.group->start(std::move(collective));
}

void Redistribution::start_rest() {
  const std::vector<Route::Step>& steps = route_->steps;
  size_t end = steps.size();
  while (end > next_ && !steps[end - 1].group) --end;
  if (end == next_ || remembering_.defined() ||
      !steps[end - 1].group->state().backend->can_chain(route_->target_mesh.device())) {
    return;
  }
  const Scoped<std::string_view> serving(RankContext::current().current_op, op_);
  const TracedScope traced(op_, *route_, event_number_);
  while (next_ < end) {
    // Only slices stand between collectives. Their data is not there yet, so they become copies.
    Tensor shard = arriving_;
    std::vector<Copy> copies;
    for (; !steps[next_].group; ++next_) {
      Tensor part = Tensor::empty(steps[next_].shape, shard.dtype(), shard.device());
      copies.push_back({Region(shard, steps[next_].kept), Region(part)});
      shard = std::move(part);
    }
    start_collective(shard, &earlier_.emplace_back(std::move(work_)), &copies);
  }
}

bool Redistribution::done() {
  // Later collectives must not start here: ranks poll at different times, and the order would
  // differ.
  return std::ranges::all_of(earlier_, &Work::done) && work_.done();
}

Tensor Redistribution::finish() {
  // In order, so that a rank that is stuck is seen to wait where it is.
  for (Work& work : std::exchange(earlier_, {})) std::exchange(work, Work()).wait();
  while (!arrived_) {
    if (arriving_.defined()) arriving_ = {};
    run_from(work_.wait());
  }
  const DeviceMesh& mesh = route_->target_mesh;
  if (mesh.is_member() && numel(route_->target.shape()) > 0) return std::move(arriving_);
  arriving_ = {};
  const PassingThrough uncounted(mesh);
  return Tensor::empty(shard_shape(mesh, route_->target), route_->dtype, shard_device(mesh));
}

Tensor shard_in(std::string_view op, const DTensor& x, const std::shared_ptr<const Route>& route) {
  return Redistribution(op, route, x, true).finish();
}

Tensor shard_in(std::string_view op, const DTensor& x, const Layout& layout) {
  if (x.layout() == layout) return state_of(x).shard;
  return shard_in(op, x, find_route(x.mesh(), x.layout(), x.mesh(), layout, x.dtype()));
}

DTensor moved(std::string_view op, const DTensor& x, const DeviceMesh& mesh, const Layout& layout) {
  const TensorState& state = state_of(x);
  if (state.layout == layout && state.mesh == mesh) return wrap(state.shard, mesh, layout);
  return wrap(
      Redistribution(op, find_route(state.mesh, state.layout, mesh, layout, x.dtype()), x).finish(),
      mesh, layout);
}

}  // namespace tessera::detail
