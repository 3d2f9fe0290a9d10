#include <cerrno>
#include <limits>
#include <thread>

#include "tessera/base/detail/cores.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/detail/settings.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/cuda/gpu_backend.h"
#include "tessera/collectives/detail/ending.h"
#include "tessera/collectives/detail/watchdog.h"
#include "tessera/collectives/mpi/mpi_backend.h"
#include "tessera/collectives/mpi/run.h"
#include "tessera/placements/hardware.h"

namespace tessera::detail {
namespace {

using Program = std::function<void(World&)>;

/// For MPI's own blocking calls at the start and the end, which may be slow on a busy machine.
/// Ranks after the first wait longer, so that one speaks before the launcher ends the others.
std::unique_ptr<Watchdog> deadline_for(std::string_view stage, int rank, const std::string& name) {
  constexpr double kLeast = 20;
  double seconds = kLeast;
  try {
    seconds = std::max(timeout_seconds(), kLeast);
  } catch (const Error&) {
    // The ranks refuse the setting together, once they can communicate.
  }
  return std::make_unique<Watchdog>(seconds + 3 * std::min(rank, 4), [=] {
    print_failure(
        name,
        text("rank {} gave up after {} s (TESSERA_TIMEOUT) in {}, which some rank has not reached",
             rank, seconds, stage));
    exit_now();
  });
}

/// Collective. Launches on parts of a host program's world may run side by side, each with a rank
/// 0, so each keeps its records in a folder named after that rank's number in the whole.
std::string subfolder_for(MPI_Comm comm) {
  int size = 0;
  int whole_size = 0;
  int first = 0;
  MPI_Comm_size(comm, &size);
  MPI_Comm_size(MPI_COMM_WORLD, &whole_size);
  MPI_Comm_rank(MPI_COMM_WORLD, &first);
  check_mpi(MPI_Bcast(&first, 1, MPI_INT, 0, comm), "MPI_Bcast");
  return size == whole_size ? "" : text("/from-rank-{}", first);
}

/// Collective. If any rank could not prepare, the lowest such says why and none has a job.
std::optional<MpiJob> prepare(MPI_Comm comm, bool may_use_thread, const std::string& name) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  uint64_t id = draw_job_id();
  check_mpi(MPI_Bcast(&id, 1, MPI_UINT64_T, 0, comm), "MPI_Bcast");
  uint64_t first_hardware = hardware_setting_hash();
  check_mpi(MPI_Bcast(&first_hardware, 1, MPI_UINT64_T, 0, comm), "MPI_Bcast");
  const std::string subfolder = subfolder_for(comm);
  std::optional<MpiJob> job;
  std::string refusal;
  try {
    JobSettings settings;
    if (hardware_setting_hash() != first_hardware) {
      fail(
          "TESSERA_HARDWARE: ranks 0 and {} have different figures, and would plan differently; "
          "give all ranks the same preset or file",
          rank);
    }
    if (!settings.flight_folder.empty()) settings.flight_folder += subfolder;
    const auto store = std::make_shared<FlightStore>(id, rank, 1, size, settings.flight_folder);
    job = MpiJob{comm, settings, {}, store, may_use_thread, name};
  } catch (const std::exception& error) {
    refusal = error.what();
  }
  int speaker = job ? size : rank;
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, &speaker, 1, MPI_INT, MPI_MIN, comm), "MPI_Allreduce");
  if (speaker < size) {
    if (speaker == rank) print_failure(name, rank == 0 ? refusal : about_rank(rank, refusal));
    check_mpi(MPI_Barrier(comm), "MPI_Barrier");
    return std::nullopt;
  }
  job->hosts = survey_hosts(comm, id, job->settings.shared_memory);
  return job;
}

void run_rank(const MpiJob& job, const Program& program) {
  RankContext context;
  const RankContext::Scope scope(context);
  context.threads = threads_for_cores(static_cast<int>(job.hosts.cores));
  const ExitHandlers exit_handlers(*job.store, job.hosts.host_of_rank.size() > 1);
  int rank = 0;
  MPI_Comm_rank(job.comm, &rank);
  const RankThread thread(*job.store, rank);
  const auto backend = std::make_shared<MpiBackend>(job);
  // It outlives a failure, since peers that lost NCCL first would report that and not the cause.
  const std::shared_ptr<Backend> gpus = with_gpus(backend, job.settings.nccl);
  try {
    World world(gpus);
    program(world);
    gpus->finish_device_work();
    backend->drain();
    // MPI_Finalize hangs while a peer is in a collective. This one meets it, and they disagree.
    const auto meet = [&] {
      return world.communicator().start(
          {.description = {CollectiveKind::exit, DType::uint8, {}}, .is_control = true});
    };
    // It starts first, so that the record shows the program's end before a failure can freeze it.
    Work meeting = meet();
    backend->end_program();
    meeting.wait();
    backend->check_mail();
    meet().wait();
    gpus->release_devices();
    backend->close();
  } catch (const std::exception& error) {
    backend->fail_job({about_rank(backend->rank(), error.what())});
  } catch (...) {
    backend->fail_job({about_rank(backend->rank(), "threw something that is no std::exception")});
  }
}

int run_on(MPI_Comm given, bool may_use_thread, const std::string& name, const Program& program) {
  int rank = 0;
  MPI_Comm_rank(given, &rank);
  auto deadline = deadline_for("launch", rank, name);
  MPI_Comm comm = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(given, &comm), "MPI_Comm_dup");
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  const std::optional<MpiJob> job = prepare(comm, may_use_thread, name);
  deadline.reset();
  if (job) run_rank(*job, program);
  MPI_Comm_free(&comm);
  return job ? 0 : 1;
}

/// A host program may call MPI while ours runs, so a thread needs the highest level.
bool host_allows_thread() {
  int level = 0;
  check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
  return level == MPI_THREAD_MULTIPLE;
}

/// Whether the host program has started MPI.
bool is_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (ended != 0) {
    fail(
        "launch: MPI has ended, and cannot start again; call launch once, or start MPI yourself "
        "and launch on a communicator");
  }
  return started != 0;
}

/// How many processes the launcher has started at the least. MPICH's counts those of each host.
int least_size(const Launcher& launcher) {
  if (launcher.size != 0) return launcher.size;
  const auto local = integer_setting("MPI_LOCALNRANKS", 0, std::numeric_limits<int>::max());
  return std::max(launcher.rank + 1, static_cast<int>(local.value_or(0)));
}

}  // namespace

int run_over_mpi(const Launcher& launcher, const std::string& program_name,
                 const Program& program) {
  const bool is_hosted = is_running();
  const int least = least_size(launcher);
  int level = MPI_THREAD_SINGLE;
  if (!is_hosted) {
    const auto deadline = deadline_for("MPI_Init", launcher.rank, program_name);
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level), "MPI_Init_thread");
  }
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  int status = 1;
  if (launcher.size == 0 ? size >= least : size == least) {
    status =
        run_on(MPI_COMM_WORLD, is_hosted ? host_allows_thread() : level >= MPI_THREAD_SERIALIZED,
               program_name, program);
  } else if (launcher.rank == 0 || (launcher.size == 0 && launcher.rank == least - 1)) {
    // Without a size, rank 0 may be unable to tell that there are others.
    print_failure(
        program_name,
        text("launch: {} started {}{} processes, but MPI sees a world of {}; start them "
             "with mpirun -n {} of the MPI that the program was built with, or srun --mpi=pmix",
             launcher.name, launcher.size == 0 ? "at least " : "", least, size, least));
  } else {
    // A launcher ends the whole job when one process fails, so rank 0 gets time to speak.
    std::this_thread::sleep_for(std::chrono::seconds(1));
  }
  if (!is_hosted) {
    const auto deadline = deadline_for("MPI_Finalize", launcher.rank, program_name);
    MPI_Finalize();
  }
  return status;
}

int run_on_communicator(int fortran_handle, const Program& program) {
  if (!is_running()) fail("launch: a communicator is given, but MPI_Init has not been called");
  MPI_Comm comm = MPI_Comm_f2c(fortran_handle);
  int is_inter = 0;
  if (comm != MPI_COMM_NULL) MPI_Comm_test_inter(comm, &is_inter);
  if (comm == MPI_COMM_NULL || is_inter != 0) {
    fail("launch: the communicator is {}; give an intracommunicator that this process is in",
         is_inter != 0 ? "an intercommunicator" : "MPI_COMM_NULL");
  }
  return run_on(comm, host_allows_thread(), program_invocation_short_name, program);
}

}  // namespace tessera::detail
