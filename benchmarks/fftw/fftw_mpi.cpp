#include <fftw3-mpi.h>

#include "tessera/base/error.h"

#include "benchmarks/fields.h"

namespace tessera::benchmarks {
namespace {

/// Out of place, as Tessera's is, and with a measured plan.
Result fftw_mpi(const Bench& bench) {
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0) throw Error("fftw_mpi runs under MPI; start it with mpirun");
  fftwf_mpi_init();
  constexpr ptrdiff_t kN = kFftPoints;
  ptrdiff_t unused = 0;
  const ptrdiff_t count = fftwf_mpi_local_size_3d_transposed(kN, kN, kN, MPI_COMM_WORLD, &unused,
                                                             &unused, &unused, &unused);
  Tensor from = Tensor::empty({count}, DType::complex64);
  Tensor to = Tensor::empty({count}, DType::complex64);
  auto* source = reinterpret_cast<fftwf_complex*>(from.mutable_bytes());
  fftwf_plan plan = fftwf_mpi_plan_dft_3d(
      kN, kN, kN, source, reinterpret_cast<fftwf_complex*>(to.mutable_bytes()), MPI_COMM_WORLD,
      FFTW_FORWARD, FFTW_MEASURE | FFTW_MPI_TRANSPOSED_OUT);
  std::fill_n(source[0], 2 * count, 1.0F);
  const double seconds = bench.median_seconds([&] { fftwf_execute(plan); });
  fftwf_destroy_plan(plan);
  // What it has measured must not speed up Tessera's plans.
  fftwf_forget_wisdom();
  return {seconds};
}

}  // namespace

Workloads fftw_workloads() { return {{"fftw_mpi", fftw_mpi}}; }

}  // namespace tessera::benchmarks
