#pragma once

#include <string>

#include "tessera/collectives/mpi/mpi_transport.h"

namespace tessera::detail {

/// Ends the job after a failure, so that the first cause is printed once and no rank is left
/// waiting. Rank 0 prints it and tells the others to stop. Whoever gets no answer does both itself,
/// and aborts the job. Callers hold the transport's lock.
class Shutdown {
 public:
  Shutdown(MpiTransport& transport, MPI_Comm comm, std::string program_name);

  [[noreturn]] void fail(const std::string& cause);
  /// Ends the process if another rank has failed.
  void heed_notices();

 private:
  /// Prints the cause, and tells all other ranks to stop without a word.
  void announce(const std::string& cause);
  [[noreturn]] void stop_all(const std::string& cause);
  [[noreturn]] void abort() const;

  MpiTransport& transport_;
  MPI_Comm comm_;
  std::string program_name_;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace tessera::detail
