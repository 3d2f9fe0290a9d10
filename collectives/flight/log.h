#pragma once

#include <array>
#include <atomic>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/collectives/detail/collective.h"
#include "tessera/collectives/flight/format.h"
#include "tessera/collectives/flight_recorder.h"

namespace tessera::detail {

class FlightLog;

/// A collective's entry, for whoever learns how it fares. It may name none.
struct FlightMark {
  FlightLog* log = nullptr;
  uint64_t number = 0;

  /// Any thread may call it. States only go forward.
  void advance(FlightEntry::State state) const;
};

/// Writes one rank's flight record. The rank's own thread adds to it. All else is lock-free and
/// open to any thread, and what is marked so also to a signal handler.
class FlightLog {
 public:
  /// With a `path`, the record is a mapping of that new file, and so outlasts a SIGKILL.
  FlightLog(uint64_t job, int rank, int world_size, const std::string& path = {});
  FlightLog(const FlightLog&) = delete;
  FlightLog& operator=(const FlightLog&) = delete;
  ~FlightLog();

  /// Claims the entries' pages now, where they would otherwise delay the first collectives.
  void claim_pages();

  /// Both give a slot for `add`, or -1 if the table is full: entries then do not name their group.
  int add_group(uint64_t id, const std::vector<int>& ranks);
  int add_messages(uint64_t id, int group_slot, int sender, int receiver);
  FlightMark add(int slot, uint64_t queue, uint64_t sequence, const Description& description,
                 int64_t received_bytes);

  int rank() const;
  /// Empty unless it is mapped.
  const std::string& path() const { return path_; }
  /// Whether the rank has started any collective.
  bool is_used() const { return count_.load(std::memory_order_acquire) > 0; }
  /// How many the rank has started in a queue, or -1 if the table was too full to tell.
  int64_t started(uint64_t queue) const;
  void reset();

  void note_takes_stop_requests();
  void note_agreed_stop();
  void note_steps_done(int64_t steps);
  /// Safe in a signal handler.
  void note_outlived_signal(int signal);

  /// The first ending stays, and the record then stands still. Safe in a signal handler.
  void end(flight::Ending ending, std::string_view cause = {}, int signal = 0);
  /// Safe in a signal handler. On failure it returns false and sets errno.
  bool write_to(const char* path) const;
  /// The record with at most so many of the latest entries.
  std::string image(int most_entries = FlightRecorder::kCapacity) const;

 private:
  friend struct FlightMark;
  struct Memory;

  int add_queue(const flight::Queue& queue);
  bool has_ended() const { return has_ended_.load(std::memory_order_relaxed); }
  /// Hands the record to `write(data, bytes)` piece by piece, without allocating.
  template <class Write>
  void copy_out(int most_entries, const Write& write) const;

  Memory* memory_;
  std::string path_;
  std::atomic<uint64_t> count_ = 0;
  std::atomic<bool> has_ended_ = false;
  std::atomic<bool> has_overflowed_ = false;
};

/// "rank-3.flight"
std::string flight_file_name(int rank);

}  // namespace tessera::detail
