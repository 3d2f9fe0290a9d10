#pragma once

#include <memory>
#include <vector>

#include "tessera/base/handle.h"
#include "tessera/collectives/communicator.h"
#include "tessera/collectives/flight_recorder.h"

namespace tessera {
namespace detail {
class Backend;
}

/// One rank's view of the job, as `launch` and `simulate` hand it out. Copies name the same world.
class World {
 public:
  explicit World(std::shared_ptr<detail::Backend> backend);

  int rank() const;
  int size() const;
  /// A number that ranks on the same host share.
  int host_of(int rank) const;

  /// Whether this rank runs alone, in a dry run, where tensors have no values.
  bool is_dry_run() const;

  /// The group of all ranks.
  Communicator communicator() const;
  /// The group of `ranks`, in that order, of which the caller must be one. Groups are made and
  /// freed without communication, so any ranks may ask for any group, and drop it, at any time.
  Communicator group(const std::vector<int>& ranks) const;

  /// This rank's latest collectives.
  FlightRecorder flight_recorder() const;

  bool operator==(const World&) const = default;

 private:
  struct State;

  static constexpr char kType[] = "World";
  detail::Handle<State, kType> state_;
};

}  // namespace tessera
