#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "tessera/collectives/detail/collective.h"
#include "tessera/collectives/flight/log.h"

namespace tessera::detail {

class Backend;
class MemberTree;

/// A back end's handle on a collective that it has started.
class Request {
 public:
  virtual ~Request() = default;
};

/// Where a collective stands in the job: members name it alike without communicating.
struct Ticket {
  /// The world ranks of the group, and the calling rank's position among them.
  std::shared_ptr<const std::vector<int>> ranks;
  int rank;
  /// The group, or for a send one direction between two of its members.
  uint64_t queue;
  uint64_t sequence;
  /// Without, the members count as one host's.
  std::shared_ptr<const MemberTree> tree = {};
  /// The back end advances it to `awaited` and `done`.
  FlightMark mark = {};
  /// What must be done before this begins: the request of `Collective::after`.
  std::shared_ptr<Request> after = {};
};

struct Group {
  struct Queue {
    uint64_t started = 0;
    /// In the flight log, from the first use on.
    std::optional<int> slot;
  };
  /// By their ids. They outlast their group, since its members let go of it at different times, and
  /// one that makes it anew must go on counting where the others do.
  using Queues = std::map<uint64_t, Queue>;

  std::shared_ptr<Backend> backend;
  std::shared_ptr<const std::vector<int>> ranks;
  int rank;
  uint64_t id;
  std::shared_ptr<Queues> queues;
  /// For traces: the mesh dims that it runs along, such as "dp+cp".
  std::string mesh_dims = {};
  /// Each from its first use on.
  Queue* queue = nullptr;
  std::shared_ptr<const MemberTree> tree = {};
};

/// Why a job ends.
struct Failure {
  std::string cause;
  /// If so, the ranks are asked where they are, and the message names the absent ones.
  bool is_timeout = false;
};

/// How one rank reaches the others.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual int host_of(int rank) const = 0;
  virtual FlightLog& log() = 0;

  virtual std::shared_ptr<Request> start(Ticket ticket, Collective&& collective) = 0;
  /// Whether a collective on `device` may be started `after` another that is still under way.
  virtual bool can_chain(Device device) const { return device != Device::cuda; }
  /// Neither returns if the job has failed or the deadline has passed.
  virtual void wait(Request& request) = 0;
  virtual bool done(Request& request) = 0;
  /// Like `done`, but asking does not count towards the deadline.
  virtual bool has_ended(Request& request) { return done(request); }

  /// Ends the job on all ranks. Under MPI any thread may call it.
  [[noreturn]] virtual void fail_job(const Failure& failure) = 0;
  /// For a thread beside the rank's own, before it does anything that the rank could notice: the
  /// job will end with this failure, whichever thread ends it. It waits for no collective.
  virtual void mark_job_failed(const Failure& /*failure*/) {}

  /// When the rank's program has returned: waits for its GPU, and throws what that has found.
  virtual void finish_device_work() {}
  /// When all ranks' programs have.
  virtual void release_devices() {}
};

}  // namespace tessera::detail
