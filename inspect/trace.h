#pragma once

#include <chrono>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/collectives/world.h"

namespace tessera {

/// Records what the calling rank does for as long as it lives. Traces may nest.
///
/// A `module` is the path of the innermost one, and in backward that of the op whose gradient it
/// is. Times are the host's, so on a GPU they show when work was queued.
class Trace {
 public:
  using Time = std::chrono::system_clock::time_point;

  struct Op {
    std::string name;
    std::string module;
    Time started_at;
    Time done_at;
  };

  struct Redistribution {
    /// The op that it served, or "backward" for a gradient's.
    std::string serves;
    std::string module;
    /// "[5, 8] (Shard(0), Replicate)", and "(Replicate, Replicate)"
    std::string from;
    std::string to;
    /// The position in `ops()` of the op for which it was chosen.
    std::optional<int> op;
    Time started_at;
    int64_t received_bytes = 0;
  };

  struct Collective {
    /// "all_reduce", "all_gather", ...
    std::string name;
    std::string serves;
    std::string module;
    /// "tp", "dp+cp", or nothing if no mesh has its group.
    std::string mesh_dims;
    std::vector<int> ranks;
    /// The payload from other ranks. An all-reduce over n counts 2(n-1)/n of its buffer.
    int64_t received_bytes;
    /// The position in `redistributions()` of the one that it is a step of.
    std::optional<int> redistribution;
    /// When it started, and when the wait for it began and ended, if there was one.
    Time started_at;
    std::optional<Time> awaited_at = {};
    std::optional<Time> done_at = {};
  };

  /// Of a pipeline's schedule. It starts before the wait for what other stages send.
  struct Action {
    /// "forward", "backward", "input gradient" or "weight gradient"
    std::string name;
    int stage;
    int micro_batch;
    Time started_at;
    Time done_at;
  };

  Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  /// Each in the order of starting.
  const std::vector<Op>& ops() const;
  const std::vector<Redistribution>& redistributions() const;
  const std::vector<Collective>& collectives() const;
  const std::vector<Action>& actions() const;
  std::vector<std::string> op_names() const;
  std::vector<std::string> collective_names() const;

  /// How many ops and collectives have that name, within the modules that the pattern names, such
  /// as "layers.*.mlp", or else anywhere. A pattern that fits nothing is an error.
  int64_t count(std::string_view name, std::string_view modules = {}) const;
  int64_t received_bytes(std::string_view modules = {}) const;
  /// A row for each module; those that differ only by a number share one.
  std::string table() const;
  void clear();

 private:
  class Recorder;

  std::unique_ptr<Recorder> recorder_;
};

/// A line for each op, and under it the redistributions chosen for it.
std::string to_string(const Trace& trace);
std::ostream& operator<<(std::ostream& out, const Trace& trace);

/// Writes all ranks' traces as one file in Chrome's trace format, which Perfetto opens. All ranks
/// must call it, and rank 0 writes.
void save_chrome_trace(const World& world, const std::string& path, const Trace& trace);

}  // namespace tessera
