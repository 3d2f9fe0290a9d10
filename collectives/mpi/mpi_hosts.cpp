#include "tessera/collectives/mpi/mpi_hosts.h"

#include "tessera/base/detail/cores.h"
#include "tessera/collectives/mpi/mpi_transport.h"

namespace tessera::detail {

Hosts survey_hosts(MPI_Comm comm, uint64_t job, bool wants_segment) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  MPI_Comm host = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host),
            "MPI_Comm_split_type");

  Hosts hosts{std::vector<int>(size), 0};
  int lowest = rank;
  check_mpi(MPI_Bcast(&lowest, 1, MPI_INT, 0, host), "MPI_Bcast");
  check_mpi(MPI_Allgather(&lowest, 1, MPI_INT, hosts.host_of_rank.data(), 1, MPI_INT, comm),
            "MPI_Allgather");

  const cpu_set_t mask = usable_cores();
  std::vector<int> users(CPU_SETSIZE);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) users[cpu] = CPU_ISSET(cpu, &mask) ? 1 : 0;
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, users.data(), CPU_SETSIZE, MPI_INT, MPI_SUM, host),
            "MPI_Allreduce");
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) hosts.cores += 1.0 / users[cpu];
  }
  // Against a sum such as 0.999 for three thirds.
  hosts.cores += 1e-6;
  hosts.segment = SharedSegment::open(host, job, lowest, wants_segment);
  MPI_Comm_free(&host);
  return hosts;
}

}  // namespace tessera::detail
