#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/mpi/mpi_backend.h"
#include "tessera/collectives/mpi/run.h"

namespace tessera::detail {
namespace {

void run_rank(MPI_Comm comm, bool may_use_thread, const std::string& program_name,
              const std::function<void(World&)>& program) {
  RankContext context;
  const RankContext::Scope scope(context);
  const Hosts hosts = survey_hosts(comm);
  context.threads = std::max(1, static_cast<int>(hosts.cores));
  const auto backend = std::make_shared<MpiBackend>(comm, hosts, may_use_thread, program_name);
  try {
    World world(backend);
    program(world);
    backend->drain();
    // MPI_Finalize hangs while a peer is in a collective. This one meets it, and they disagree.
    const auto meet = [&] {
      world.communicator()
          .start({.description = {CollectiveKind::exit, DType::uint8, {}}, .is_control = true})
          .wait();
    };
    meet();
    backend->check_mail();
    meet();
    backend->close();
  } catch (const std::exception& error) {
    backend->fail_job(text("rank {}: {}", backend->rank(), error.what()));
  } catch (...) {
    backend->fail_job(text("rank {}: threw something that is no std::exception", backend->rank()));
  }
}

}  // namespace

void run_over_mpi(const Launcher& launcher, const std::string& program_name,
                  const std::function<void(World&)>& program) {
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized != 0) {
    fail("launch: MPI has been started before; call launch once, and leave MPI_Init to it");
  }
  int granted = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &granted), "MPI_Init_thread");
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (launcher.size != 0 && launcher.size != size) {
    MPI_Finalize();
    fail(
        "launch: {} started {} processes, but MPI sees a world of {}; start them with mpirun -n "
        "{}, or srun --mpi=pmix",
        launcher.name, launcher.size, size, launcher.size);
  }
  MPI_Comm comm = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &comm), "MPI_Comm_dup");
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  run_rank(comm, granted >= MPI_THREAD_SERIALIZED, program_name, program);
  MPI_Comm_free(&comm);
  MPI_Finalize();
}

}  // namespace tessera::detail
