#pragma once

#include <csignal>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/collectives/detail/collective.h"
#include "tessera/collectives/flight/format.h"
#include "tessera/collectives/flight_recorder.h"

namespace tessera::detail {

/// The flight records of some ranks of one job, read back.
struct FlightRecords {
  struct Queue {
    std::vector<int> ranks;
    int sender = -1;
    int receiver = -1;

    /// The ranks that must take part.
    std::vector<int> members() const { return sender < 0 ? ranks : std::vector{sender, receiver}; }
  };

  struct Entry {
    uint64_t queue;
    uint64_t sequence;
    Description description;
    int64_t received_bytes;
    FlightEntry::State state;
    int64_t began;
    int64_t ended;
    /// When the rank began to wait, or 0. Version 1 does not tell, and has `began` here.
    int64_t awaited = 0;
  };

  struct Rank {
    flight::Ending ending = flight::Ending::none;
    int signal = 0;
    int64_t ended = 0;
    std::string cause;
    /// "process 4711 on node3"
    std::string process;
    /// Whether some of it is missing.
    bool is_cut_short = false;
    /// How many it has started in each queue.
    std::map<uint64_t, uint64_t> started;
    /// The oldest first.
    std::vector<Entry> entries;
    std::string host;
    flight::Progress progress;
    /// How many it has started since its last step ended, or else since it began.
    int64_t collectives_in_step = 0;

    /// Whether a handler took a SIGTERM, and the record then stops without an ending.
    bool was_told_to_end() const {
      return ending == flight::Ending::none && progress.outlived_signal == SIGTERM;
    }
    /// As after a SIGKILL that came unannounced, or while it still runs.
    bool is_silent() const { return ending == flight::Ending::none && !was_told_to_end(); }
  };

  /// Takes as much of a record as is there. Errors name `source`.
  void add(std::string_view image, std::string_view source);

  /// "all_reduce(float32[3], sum) (collective 4 of the group [0, 1])"
  std::string describe(const Entry& entry) const;
  std::string describe_place(const Entry& entry) const;

  int world_size = 0;
  std::map<int, Rank> ranks;
  std::map<uint64_t, Queue> queues;
};

/// The checked header of a record.
flight::Header read_flight_header(std::string_view image, std::string_view source);

}  // namespace tessera::detail
