#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace tessera {

/// Something that a rank did. The views last only while the sink is being called.
struct Event {
  enum class Kind : uint8_t { op, collective };

  Kind kind = Kind::op;
  /// "add", "all_reduce", ...
  std::string_view name = {};
  /// The op that a collective serves, if any.
  std::string_view serves = {};
  /// The world ranks of a collective's group.
  std::span<const int> ranks = {};
  /// The payload that reaches this rank from others. An all-reduce over n ranks counts 2(n-1)/n
  /// of its buffer and a reduce-scatter n-1 times the rank's share, whatever the algorithm.
  int64_t received_bytes = 0;
};

/// Hears the events of the rank that made it, for as long as it lives. Sinks may nest.
class EventSink {
 public:
  EventSink();
  EventSink(const EventSink&) = delete;
  EventSink& operator=(const EventSink&) = delete;
  virtual ~EventSink();

  virtual void on_event(const Event& event) = 0;
};

}  // namespace tessera
