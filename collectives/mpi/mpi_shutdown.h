#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/flight/store.h"
#include "tessera/collectives/mpi/mpi_notices.h"

namespace tessera::detail {

/// Ends the job after a failure, so that the first cause is printed once, every rank saves its
/// record and none is left waiting. Rank 0 speaks: after a timeout it asks all ranks where they
/// are, then it prints and tells them to stop. Whoever gets no word from it speaks in its place.
/// Callers hold the back end's lock, except for `record_failure`.
class Shutdown {
 public:
  Shutdown(Notices& notices, FlightStore& store, MPI_Comm comm, std::string program_name);

  /// Notes a failure of this rank, and gives its first one: the later ones are its effects.
  Failure record_failure(const Failure& failure);
  /// Ends the job with this rank's first failure.
  [[noreturn]] void fail(const Failure& latest);
  void abort_if_failed();
  /// Answers a question, or ends the process if another rank has failed.
  void heed(const Notice& notice);

 private:
  [[noreturn]] void speak(const Notice& report);
  /// What the ranks' answers say. Empty if a lower rank is asking too, and will speak.
  std::optional<std::string> inquire();
  [[noreturn]] void obey(const Notice& order);
  void tell_all(Notice::Kind kind);

  Notices& notices_;
  FlightStore& store_;
  MPI_Comm comm_;
  std::string program_name_;
  int rank_ = 0;
  int size_ = 0;
  std::mutex first_failure_mutex_;
  std::optional<Failure> first_failure_;
};

}  // namespace tessera::detail
