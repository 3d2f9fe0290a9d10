#include "tessera/launch/stop_requests.h"

#include <atomic>
#include <optional>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/detail/backend.h"
#include "tessera/launch/detail/stop_signals.h"

namespace tessera {
namespace {

detail::FlightLog& flight_log_of(const World& world) {
  return world.communicator().state().backend->log();
}

/// On the host, so that it waits for no device. It is no payload, so traces do not count it.
Work start_vote(const World& world, bool wants_stop) {
  const detail::Scoped<std::string_view> serving(RankContext::current().current_op, "StopRequests");
  const Tensor vote = Tensor::from<int64_t>({wants_stop ? 1 : 0});
  detail::Collective collective{
      .description = {detail::CollectiveKind::all_reduce, vote.dtype(), vote.shape()},
      .input = vote,
      .result = Tensor::empty(vote.shape(), vote.dtype()),
      .is_control = true};
  collective.description.op = ReduceOp::max;
  return world.communicator().start(std::move(collective));
}

void note_steps(const World& world, int64_t steps) {
  if (steps < 0) detail::fail("StopRequests: the step is {}; count from 0 or more", steps);
  flight_log_of(world).note_steps_done(steps);
}

}  // namespace

void detail::note_takes_stop_requests(const World& world) {
  flight_log_of(world).note_takes_stop_requests();
}

namespace preemption {

struct StopRequests::State {
  explicit State(World world) : world(std::move(world)) {}

  World world;
  std::optional<detail::StopSignals> signals;
  std::atomic<bool> is_requested = false;
  std::optional<Work> vote;
  bool is_agreed = false;
};

StopRequests::StopRequests(const World& world, int64_t steps_done)
    : state_(std::make_unique<State>(world)) {
  note_steps(world, steps_done);
  if (world.is_dry_run()) return;
  state_->signals.emplace();
  detail::note_takes_stop_requests(world);
}

StopRequests::~StopRequests() = default;

void StopRequests::request() { state_->is_requested = true; }

bool StopRequests::is_agreed_after(int64_t step) {
  State& state = *state_;
  note_steps(state.world, step);
  if (state.is_agreed || state.world.is_dry_run()) return state.is_agreed;
  // Every rank started this vote a whole step ago.
  state.is_agreed = state.vote && state.vote->wait().item<int64_t>() != 0;
  if (state.is_agreed) {
    detail::note_agreed_stop();
    flight_log_of(state.world).note_agreed_stop();
  } else {
    state.vote = start_vote(state.world, state.is_requested || detail::StopSignals::has_come());
  }
  return state.is_agreed;
}

}  // namespace preemption
}  // namespace tessera
