#pragma once

#include <sched.h>

namespace tessera::detail {

/// The cores on which the calling thread's kernels may run. Empty if the system does not say.
cpu_set_t usable_cores();

/// `cores`, or OMP_NUM_THREADS if that is less; at least one.
int threads_for_cores(int cores);

}  // namespace tessera::detail
