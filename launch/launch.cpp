#include "tessera/launch/launch.h"

#include <cstdlib>
#include <iostream>
#include <thread>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/settings.h"
#include "tessera/collectives/detail/ending.h"
#include "tessera/collectives/detail/job_settings.h"
#include "tessera/collectives/flight/store.h"
#include "tessera/collectives/local_tensor/launch_simulation.h"
#include "tessera/collectives/mpi/run.h"
#include "tessera/inspect/dry_run.h"
#include "tessera/launch/detail/misspelt_settings.h"
#include "tessera/launch/detail/stop_signals.h"
#include "tessera/launch/stop_requests.h"

namespace tessera {
namespace {

using Program = std::function<void(World&)>;

/// What ran is reported even if the program then fails, as one does that reads its loss.
void launch_dry_run(int ranks, const Program& program) {
  DryRunOptions options;
  options.rank =
      static_cast<int>(detail::integer_setting("TESSERA_DRY_RANK", 0, ranks - 1).value_or(0));
  options.hardware = detail::hardware_setting().value_or(options.hardware);
  std::exception_ptr failure;
  const auto guarded = [&](World& world) {
    try {
      program(world);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  };
  const DryRunReport report = dry_run(ranks, guarded, options);
  if (!failure || report.total.flops > 0 || report.total.collectives > 0 ||
      report.checkpoint_bytes > 0) {
    std::cout << report;
  }
  if (failure) std::rethrow_exception(failure);
}

/// A job that is refused before its ranks begin has no flight records. Where they are asked for,
/// this leaves one, by which `tessera-run` knows that another try is of no use.
void record_refusal(const std::string& cause) {
  const char* folder = std::getenv("TESSERA_FLIGHT_DIR");
  if (folder == nullptr || *folder == '\0') return;
  try {
    detail::FlightStore store(detail::draw_job_id(), 0, 1, 1, folder);
    store.log(0).end(detail::flight::Ending::failed, cause);
  } catch (const Error&) {
    // The folder may be the very cause.
  }
}

/// The status of `job`, or that of a stop if its ranks have agreed on one.
int status_of(const std::function<int()>& job) {
  const int64_t before = detail::agreed_stop_count();
  const int status = job();
  return status == 0 && detail::agreed_stop_count() > before ? preemption::kStoppedStatus : status;
}

int launch_ranks(const std::optional<Launcher>& launcher, const std::string& name,
                 const Program& program, const LaunchOptions& options) {
  std::optional<detail::StopSignals> signals;
  if (options.takes_stop_requests) signals.emplace();
  const auto noted = [&](World& world) {
    if (options.takes_stop_requests) detail::note_takes_stop_requests(world);
    program(world);
  };
  const bool speaks = !launcher || launcher->rank == 0;
  try {
    if (!launcher) {
      const int ranks =
          options.simulated_ranks != 0 ? options.simulated_ranks : detail::JobSettings().ranks;
      return detail::launch_simulation(ranks, name, noted, options.simulation);
    }
    // It does not return from a failure of the program.
    const int status = detail::run_over_mpi(*launcher, name, noted);
    if (status != 0 && speaks) record_refusal("a setting or the launcher was refused");
    return status;
  } catch (const std::exception& error) {
    if (speaks) record_refusal(error.what());
    throw;
  }
}

}  // namespace

int launch(int argc, char** argv, const Program& program, const LaunchOptions& options) {
  const std::string path = argc > 0 ? argv[0] : "tessera";
  const std::string name = path.substr(path.rfind('/') + 1);
  const std::optional<Launcher> launcher = find_launcher();
  if (!launcher || launcher->rank == 0) {
    for (const std::string& line : detail::misspelt_settings())
      detail::print_failure(name, "warning: " + line);
  }
  try {
    if (const auto ranks = detail::integer_setting("TESSERA_DRY_RUN", 1, kMaxDryRunRanks)) {
      if (launcher && launcher->size != 1) {
        detail::fail("TESSERA_DRY_RUN: a dry run is one process; start it without {}",
                     launcher->name);
      }
      launch_dry_run(static_cast<int>(*ranks), program);
      return 0;
    }
    return status_of([&] { return launch_ranks(launcher, name, program, options); });
  } catch (const std::exception& error) {
    // A launcher ends the whole job when one process fails, so rank 0 gets time to speak.
    if (launcher && launcher->rank != 0) std::this_thread::sleep_for(std::chrono::seconds(1));
    detail::print_failure(name, error.what());
    return 1;
  }
}

int detail::launch_on_communicator(int fortran_handle, const Program& program) {
  return status_of([&] { return run_on_communicator(fortran_handle, program); });
}

}  // namespace tessera
