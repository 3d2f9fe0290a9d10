#include "tessera/base/detail/cores.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include <omp.h>

namespace tessera::detail {

cpu_set_t usable_cores() {
  // Launchers bind ranks to cores, which std::thread::hardware_concurrency() does not see.
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) CPU_ZERO(&cores);
  if (omp_get_proc_bind() == omp_proc_bind_false) return cores;
  // OpenMP has bound this thread to one place, and keeps the others for its team.
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    for (const int id : ids) CPU_SET(id, &cores);
  }
  return cores;
}

int threads_for_cores(int cores) {
  // Of a list, the first number counts. OpenMP itself warns of a malformed value, and ignores it.
  const char* value = std::getenv("OMP_NUM_THREADS");
  const int64_t most = value != nullptr ? std::strtoll(value, nullptr, 10) : 0;
  return std::max(1, most > 0 && most < cores ? static_cast<int>(most) : cores);
}

}  // namespace tessera::detail
