#pragma once

#include <deque>
#include <map>

#include "tessera/dtensor/dtensor.h"
#include "tessera/pipeline/detail/crossing.h"
#include "tessera/pipeline/schedule.h"

namespace tessera::detail {

/// A rank's messages to and from its peers along the pipeline's mesh dim.
///
/// Sending never waits. Messages from one peer arrive in the order of that peer's actions, which
/// need not be the order in which they are used. So a rank reads its peer's list, and starts its
/// receives in the same order. If the peer runs F0 F1 and this rank F1 F0, then asking for the
/// tensors of micro-batch 1 first starts the receives for micro-batch 0, and keeps them.
class StageLinks {
 public:
  /// Of a micro-batch. It may have to run the model, so it is called only from `expect`.
  using Outliner = std::function<const Outline&(int micro_batch)>;

  struct Message {
    int micro_batch;
    /// Its position in the outline.
    int crossing;
    bool is_gradient;

    auto operator<=>(const Message&) const = default;
  };

  StageLinks(const nn::PipelineSchedule& schedule, Communicator group, Device device, Coordinate at,
             Outliner outline, bool has_backward);

  /// Starts the receives of what `action` needs, so that they go on while the rank computes.
  void expect(const nn::PipelineAction& action);
  /// The shard of an expected message.
  Tensor take(const Message& message);
  void send(const Message& message, const Crossing& crossing, const Tensor& shard);
  /// Lets go of what has been sent, and with `all` waits until that is everything.
  void retire_sends(bool all);

 private:
  /// Starts the receives of all that the next of the peer's actions sends here.
  void expect_next_from(int peer);
  int rank_of_receiver(const Crossing& crossing, bool is_gradient) const {
    return schedule_.rank_of(is_gradient ? crossing.from : crossing.to);
  }

  const nn::PipelineSchedule& schedule_;
  Communicator group_;
  Device device_;
  /// Where the rank stands in a stage's mesh.
  Coordinate at_;
  Outliner outline_;
  bool has_backward_;
  /// For each peer: how many of its actions have had their receives started.
  std::vector<size_t> read_;
  std::map<Message, Work> arriving_;
  std::deque<Work> leaving_;
};

}  // namespace tessera::detail
