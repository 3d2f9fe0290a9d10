#include "tessera/base/detail/format.h"
#include "tessera/collectives/mpi/run.h"

namespace tessera::detail {

void run_over_mpi(const Launcher& launcher, const std::string& /*program_name*/,
                  const std::function<void(World&)>& /*program*/) {
  fail(
      "launch: started by {}, but Tessera was built without MPI; install MPI and build again, or "
      "start the program directly to simulate the ranks",
      launcher.name);
}

}  // namespace tessera::detail
