#include "tessera/pipeline/detail/stage_links.h"

#include "tessera/base/detail/hash.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/detail/collective.h"

namespace tessera::detail {
namespace {

using nn::PipelineAction;

constexpr std::string_view kServed = "run_pipeline";

/// Ranks that differ in their programs or their schedules get an error, and no wrong tensor.
Description describe(CollectiveKind kind, const StageLinks::Message& message,
                     const Crossing& crossing) {
  const auto numbers = {message.micro_batch, message.crossing, message.is_gradient ? 1 : 0,
                        crossing.from, crossing.to};
  return {kind, crossing.dtype, crossing.layout.shape(), mix_all(crossing.layout.hash(), numbers)};
}

}  // namespace

StageLinks::StageLinks(const nn::PipelineSchedule& schedule, Communicator group, Device device,
                       Coordinate at, Outliner outline, bool has_backward)
    : schedule_(schedule),
      group_(std::move(group)),
      device_(device),
      at_(std::move(at)),
      outline_(std::move(outline)),
      has_backward_(has_backward),
      read_(schedule.ranks()) {}

void StageLinks::expect(const PipelineAction& action) {
  if (action.kind == PipelineAction::Kind::weight_gradient) return;
  const bool is_gradient = action.kind != PipelineAction::Kind::forward;
  const std::vector<Crossing>& crossings = outline_(action.micro_batch).crossings;
  for (int i = 0; i < std::ssize(crossings); ++i) {
    const Crossing& crossing = crossings[i];
    const bool is_needed = is_gradient ? crossing.from == action.stage && crossing.has_gradient
                                       : crossing.to == action.stage;
    const int peer = rank_of_receiver(crossing, !is_gradient);
    if (!is_needed || peer == group_.rank()) continue;
    while (!arriving_.contains({action.micro_batch, i, is_gradient})) expect_next_from(peer);
  }
}

void StageLinks::expect_next_from(int peer) {
  const PipelineAction& action = schedule_.actions(peer).at(read_[peer]++);
  const bool is_gradient = action.kind != PipelineAction::Kind::forward;
  if (action.kind == PipelineAction::Kind::weight_gradient || (is_gradient && !has_backward_))
    return;
  const std::vector<Crossing>& crossings = outline_(action.micro_batch).crossings;
  const Scoped<std::string_view> serving(RankContext::current().current_op, kServed);
  for (int i = 0; i < std::ssize(crossings); ++i) {
    const Crossing& crossing = crossings[i];
    const bool is_sent = is_gradient ? crossing.to == action.stage && crossing.has_gradient
                                     : crossing.from == action.stage;
    if (!is_sent || rank_of_receiver(crossing, is_gradient) != group_.rank()) continue;
    const Message message{action.micro_batch, i, is_gradient};
    const Tensor shard = Tensor::empty(crossing.layout.local_shape(at_), crossing.dtype, device_);
    arriving_.emplace(
        message, group_.start({.description = describe(CollectiveKind::receive, message, crossing),
                               .result = shard,
                               .receives = {{peer, Region(shard)}}}));
  }
}

Tensor StageLinks::take(const Message& message) {
  const Scoped<std::string_view> serving(RankContext::current().current_op, kServed);
  Tensor shard = arriving_.at(message).wait();
  arriving_.erase(message);
  return shard;
}

void StageLinks::send(const Message& message, const Crossing& crossing, const Tensor& shard) {
  const int peer = rank_of_receiver(crossing, message.is_gradient);
  if (peer == group_.rank()) {
    arriving_.emplace(message, Work(shard));
    return;
  }
  const Scoped<std::string_view> serving(RankContext::current().current_op, kServed);
  leaving_.push_back(group_.start({.description = describe(CollectiveKind::send, message, crossing),
                                   .input = shard,
                                   .sends = {{peer, Region(shard)}}}));
}

void StageLinks::retire_sends(bool all) {
  while (!leaving_.empty() && (all || leaving_.front().done())) {
    leaving_.front().wait();
    leaving_.pop_front();
  }
}

}  // namespace tessera::detail
