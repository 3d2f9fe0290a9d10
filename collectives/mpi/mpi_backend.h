#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "tessera/collectives/detail/job_settings.h"
#include "tessera/collectives/mpi/mpi_shared_transport.h"
#include "tessera/collectives/mpi/mpi_shutdown.h"

namespace tessera::detail {

/// What the ranks agree on before the program starts.
struct MpiJob {
  /// The back end's alone.
  MPI_Comm comm;
  JobSettings settings;
  Hosts hosts;
  std::shared_ptr<FlightStore> store;
  /// Without, only waits make progress.
  bool may_use_thread;
  std::string program_name;
};

/// Drives the engine over MPI: inside waits, and between them on a thread of its own, since MPI
/// moves nothing unless it is called. Any failure ends the job.
class MpiBackend final : public Backend {
 public:
  explicit MpiBackend(MpiJob job);
  ~MpiBackend() override;

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(job_.hosts.host_of_rank.size()); }
  int host_of(int rank) const override { return job_.hosts.host_of_rank[rank]; }
  FlightLog& log() override { return log_; }

  std::shared_ptr<Request> start(Ticket ticket, Collective&& collective) override;
  void wait(Request& request) override;
  bool done(Request& request) override;
  bool has_ended(Request& request) override;
  [[noreturn]] void fail_job(const Failure& failure) override;
  void mark_job_failed(const Failure& failure) override { shutdown_.record_failure(failure); }

  /// Waits for all that has been started.
  void drain();
  /// From now on, whoever waits for more from this rank ends the job at once.
  void end_program();
  /// Refuses messages that nobody received.
  void check_mail();
  /// Lets go of MPI, after the last collective.
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  Lock enter();
  bool poll();
  /// `awaited()` gives the operation to blame, or null.
  template <class IsOver, class Awaited>
  void poll_until(const IsOver& is_over, const Awaited& awaited);
  [[noreturn]] void time_out(const Operation* operation);
  void remind_sender(const Operation& operation);
  void heed_notices();
  void run_in_background();
  void stop_thread();

  MpiJob job_;
  int rank_;
  FlightLog& log_;
  std::mutex mutex_;
  MpiTransport mpi_{job_.comm};
  SharedTransport transport_{mpi_, job_.hosts, rank_};
  Engine engine_{transport_, job_.settings.piece_bytes};
  Notices notices_{job_.comm};
  Shutdown shutdown_{notices_, *job_.store, job_.comm, job_.program_name};
  bool has_returned_ = false;
  bool closed_ = false;
  uint64_t started_ = 0;
  bool dozing_ = false;
  std::chrono::steady_clock::time_point last_reminder_;
  std::condition_variable alarm_;
  std::thread thread_;
};

}  // namespace tessera::detail
