#pragma once

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {

constexpr int64_t kFftPoints = 256;

/// FFTW-MPI's own transform of `fft`'s cube, with transposed output. Empty in a build without it.
Workloads fftw_workloads();

}  // namespace tessera::benchmarks
