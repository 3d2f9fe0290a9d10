#pragma once

#include <memory>
#include <vector>

#include <mpi.h>

#include "tessera/collectives/shared_memory/outbox.h"

namespace tessera::detail {

/// Memory that the ranks of a host share. Its name is gone once all have mapped it, so no way of
/// ending leaves a file behind.
class SharedSegment {
 public:
  struct Area {
    Inbox inbox;
    alignas(4096) std::array<std::byte, Outbox::kBytes> outbox;
  };

  /// Collective on `host`. Null on all of its ranks if one does not want it or cannot have it.
  static std::unique_ptr<SharedSegment> open(MPI_Comm host, uint64_t job, int lowest_rank,
                                             bool wanted);

  SharedSegment(Area* areas, size_t count) : areas_(areas), count_(count) {}
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;
  ~SharedSegment();

  /// Of the rank at `place` among those of the host.
  Area& area(int place) const { return areas_[place]; }

 private:
  Area* areas_;
  size_t count_;
};

}  // namespace tessera::detail
