#pragma once

#include <map>
#include <memory>
#include <vector>

#include "tessera/collectives/detail/collective.h"

namespace tessera::detail {

class Backend;

/// A back end's handle on a collective that it has started.
class Request {
 public:
  virtual ~Request() = default;
};

/// Where a collective stands in the job: members name it alike without having talked.
struct Ticket {
  /// The world ranks of the group, and the calling rank's position among them.
  std::shared_ptr<const std::vector<int>> ranks;
  int rank;
  /// The group, or for a send one direction between two of its members.
  uint64_t queue;
  uint64_t sequence;
};

struct Group {
  std::shared_ptr<Backend> backend;
  std::shared_ptr<const std::vector<int>> ranks;
  int rank;
  uint64_t id;
  /// The next sequence number of each of the group's queues.
  std::map<uint64_t, uint64_t> sequences = {};
};

/// How one rank reaches the others.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual int host_of(int rank) const = 0;

  virtual std::shared_ptr<Request> start(const Ticket& ticket, Collective collective) = 0;
  /// Both throw if the job has failed or the deadline has passed.
  virtual void wait(Request& request) = 0;
  virtual bool done(Request& request) = 0;
};

/// The seconds that a wait may take: `TESSERA_TIMEOUT`, or ten minutes.
double timeout_seconds();

}  // namespace tessera::detail
