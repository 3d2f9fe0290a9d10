#pragma once

// What a rank does, told to whoever watches it: traces and dry runs. Views last only for the call.

#include <cstdint>
#include <span>
#include <string_view>

#include "tessera/base/dtype.h"
#include "tessera/base/rank_context.h"

namespace tessera::detail {

struct OpEvent {
  /// The same at its end.
  const void* id;
  std::string_view name;
  /// If not, the rank only passes through it.
  bool is_member;
};

struct RedistributionEvent {
  /// The same each time that it goes on.
  uint64_t number;
  std::string_view serves;
  std::string_view from;
  std::string_view to;
};

struct CollectiveEvent {
  /// The same when it is awaited.
  uint64_t number;
  std::string_view name;
  std::string_view serves;
  /// The mesh dims that its group runs along, such as "dp+cp", or nothing.
  std::string_view mesh_dims;
  /// World ranks. Only a message has a peer.
  std::span<const int> ranks;
  int peer;
  /// The payload that reaches this rank from others. An all-reduce over n ranks counts 2(n-1)/n
  /// of its buffer and a reduce-scatter n-1 times the rank's share, whatever the algorithm.
  int64_t received_bytes;
  /// One member's terms of a reduction, or all that is broadcast, gathered or scattered.
  int64_t whole_bytes;
  DType dtype;
  /// Whether it is a reduction that rounds: a sum, mean or product of floats.
  bool rounds;
};

/// A kernel on `meta`, in a dry run.
struct KernelEvent {
  /// Read and written.
  double bytes;
  /// Of matrix products, in `dtype`.
  double flops = 0;
  DType dtype = DType::float32;
  bool is_attention = false;
};

/// What some of a block of memory has turned out to be for.
struct UseEvent {
  enum class Use : uint8_t { parameter, gradient, optimizer };

  const void* block;
  int64_t bytes;
  Use use;
  /// Tells the parameters apart that share a block.
  const void* owner;
  std::string_view module;
};

/// An action of a pipeline's schedule.
struct ActionEvent {
  /// "forward", "backward", "input gradient" or "weight gradient"
  std::string_view name;
  int stage;
  int micro_batch;
};

/// Hears the rank that made it, for as long as it lives. Sinks may nest.
class EventSink {
 public:
  EventSink();
  EventSink(const EventSink&) = delete;
  EventSink& operator=(const EventSink&) = delete;
  virtual ~EventSink();

  virtual void on_op(const OpEvent& /*op*/) {}
  virtual void on_op_end(const void* /*id*/) {}
  /// The collectives until the pause are its own.
  virtual void on_redistribution(const RedistributionEvent& /*redistribution*/) {}
  virtual void on_redistribution_pause() {}
  virtual void on_collective(const CollectiveEvent& /*collective*/) {}
  virtual void on_wait(uint64_t /*number*/) {}
  virtual void on_wait_end(uint64_t /*number*/) {}
  virtual void on_action(const ActionEvent& /*action*/) {}
  virtual void on_action_end() {}
  /// A schedule has ended that leaves this share of the time idle, if its stages are all alike.
  virtual void on_schedule_end(std::string_view /*mesh_dim*/, double /*idle_share*/) {}

  virtual void on_kernel(const KernelEvent& /*kernel*/) {}
  /// Of memory on `meta`.
  virtual void on_allocation(const void* /*block*/, int64_t /*bytes*/) {}
  virtual void on_release(const void* /*block*/) {}
  virtual void on_use(const UseEvent& /*use*/) {}
  /// An optimizer has been made, or has made a step.
  virtual void on_optimizer(bool /*stepped*/) {}
};

inline bool is_watched() { return !RankContext::current().sinks.empty(); }

template <class... Parameters>
void emit(void (EventSink::*hear)(Parameters...),
          const std::type_identity_t<Parameters>&... arguments) {
  for (EventSink* sink : RankContext::current().sinks) (sink->*hear)(arguments...);
}

/// A number above zero that this rank has not had before.
uint64_t next_event_number();
/// A copy of `name` that lasts as long as the rank.
std::string_view lasting_name(std::string_view name);

}  // namespace tessera::detail
