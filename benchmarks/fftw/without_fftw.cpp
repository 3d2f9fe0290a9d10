#include "benchmarks/fields.h"

namespace tessera::benchmarks {

Workloads fftw_workloads() { return {}; }

}  // namespace tessera::benchmarks
