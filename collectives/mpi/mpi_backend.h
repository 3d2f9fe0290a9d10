#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "tessera/collectives/mpi/mpi_hosts.h"
#include "tessera/collectives/mpi/mpi_shutdown.h"

namespace tessera::detail {

/// Drives the engine over MPI: inside waits, and between them on a thread of its own, since MPI
/// moves nothing unless it is called. Any failure ends the job.
class MpiBackend final : public Backend {
 public:
  /// `comm` must be the back end's alone. Without `may_use_thread`, only waits make progress.
  MpiBackend(MPI_Comm comm, Hosts hosts, bool may_use_thread, std::string program_name);
  ~MpiBackend() override;

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(hosts_.host_of_rank.size()); }
  int host_of(int rank) const override { return hosts_.host_of_rank[rank]; }

  std::shared_ptr<Request> start(const Ticket& ticket, Collective collective) override;
  void wait(Request& request) override;
  bool done(Request& request) override;

  /// Waits for all that this rank has started.
  void drain();
  /// Refuses messages that nobody received.
  void check_mail();
  /// Lets go of MPI, after the last collective.
  void close();
  [[noreturn]] void fail_job(const std::string& cause);

 private:
  using Lock = std::unique_lock<std::mutex>;

  Lock enter();
  bool poll();
  template <class IsOver, class Describe>
  void poll_until(const IsOver& is_over, const Describe& describe);
  void run_in_background();
  void stop_thread();

  int rank_ = 0;
  Hosts hosts_;
  double timeout_ = timeout_seconds();
  std::mutex mutex_;
  MpiTransport transport_;
  Engine engine_{transport_};
  Shutdown shutdown_;
  bool closed_ = false;
  uint64_t started_ = 0;
  bool dozing_ = false;
  std::condition_variable alarm_;
  std::thread thread_;
};

}  // namespace tessera::detail
