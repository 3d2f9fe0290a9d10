#pragma once

#include <deque>
#include <string>
#include <vector>

#include "tessera/collectives/flight/log.h"

namespace tessera::detail {

/// A number for a new job.
uint64_t draw_job_id();

/// Holds the flight logs of a process's ranks, and puts them on disk when the job goes wrong.
class FlightStore {
 public:
  struct Saved {
    bool is_whole;
    /// One process on each host makes the temporary folder.
    bool made_folder;
  };

  /// For `count` ranks from `first`. With a `folder` the logs are files in it from the start, and
  /// those of the last job move to its `previous/`. Without, they go to a temporary one on demand.
  FlightStore(uint64_t job, int first, int count, int world_size, const std::string& folder);

  FlightLog& log(int rank) { return logs_[rank - first_]; }
  int count() const { return static_cast<int>(logs_.size()); }
  bool is_used() const;
  /// "the flight records are in ..."
  const std::string& hint() const { return hint_; }

  /// Ends the logs that have not ended. Safe in a signal handler.
  void end_all(flight::Ending ending, int signal = 0);
  /// Safe in a signal handler.
  void note_outlived_signal(int signal);
  /// Safe in a signal handler.
  Saved save() const;
  /// Saves, and gives the line that says where the records are, or that they are lost.
  std::string save_and_describe() const;
  /// The records are saved, or need not be. The signal by which a launcher then ends the process
  /// must not write them anew, since a SIGKILL may follow at any moment.
  void close() { is_closed_ = true; }
  bool is_closed() const { return is_closed_; }

 private:
  int first_;
  std::string folder_;
  std::string hint_;
  std::deque<FlightLog> logs_;
  /// Empty if the logs are mapped.
  std::vector<std::string> paths_;
  std::atomic<bool> is_closed_ = false;
};

/// While it lives, a fatal signal or a call of `exit` saves the records before it takes its course.
class ExitHandlers {
 public:
  /// `has_peers` says that other processes on this host may be writing theirs.
  ExitHandlers(FlightStore& store, bool has_peers);
  ExitHandlers(const ExitHandlers&) = delete;
  ExitHandlers& operator=(const ExitHandlers&) = delete;
  ~ExitHandlers();

 private:
  /// Handlers belong to the process, so only one at a time is in charge.
  bool is_registered_;
};

/// For a handler that has taken the place of `ExitHandlers`' and lets the process go on: notes the
/// signal and saves the records, since a SIGKILL may follow. Safe in a signal handler.
void record_outlived_signal(int signal);

/// Marks the calling thread as a rank's, where `ExitHandlers` has the store. A crash or a call of
/// `exit` on it is then laid to that rank, and an overflow of its stack still saves the records.
class RankThread {
 public:
  RankThread(FlightStore& store, int rank);
  RankThread(const RankThread&) = delete;
  RankThread& operator=(const RankThread&) = delete;
  ~RankThread();

  /// Ends the rank's record as the cause, and those of the process's other ranks. No launcher names
  /// a simulated rank, so this prints that it did `event`. Safe in a signal handler.
  void take_blame(flight::Ending ending, int signal, std::string_view event) const;

 private:
  FlightStore& store_;
  int rank_;
  /// "train: rank 3 "
  std::string subject_;
  /// Empty if the thread had a stack for handlers already.
  std::vector<std::byte> signal_stack_;
};

}  // namespace tessera::detail
