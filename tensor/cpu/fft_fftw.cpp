#include <memory>
#include <mutex>

#include <fftw3.h>

#include "tessera/base/error.h"
#include "tessera/tensor/cpu/fft_lines.h"

namespace tessera::detail::cpu {
namespace {

/// Of FFTW's functions, only those that run a plan may be called by several threads at once.
std::mutex& planner_mutex() {
  static std::mutex mutex;
  return mutex;
}

/// Measured plans would be faster, but could differ between ranks, whose replicas would then drift.
template <class Complex, class Plan>
std::function<void()> planned(const FftLines& lines, Complex* from, Complex* to,
                              Plan (*make)(int, const fftw_iodim64*, int, const fftw_iodim64*,
                                           Complex*, Complex*, int, unsigned),
                              void (*execute)(Plan), void (*destroy)(Plan)) {
  const fftw_iodim64 along{lines.n, lines.between_points, lines.between_points};
  const fftw_iodim64 across{lines.count, lines.between_lines, lines.between_lines};
  std::unique_lock lock(planner_mutex());
  Plan made = make(1, &along, 1, &across, from, to, lines.inverse ? FFTW_BACKWARD : FFTW_FORWARD,
                   FFTW_ESTIMATE);
  lock.unlock();
  if (made == nullptr) throw Error("fft: FFTW has no plan for this length");
  const std::shared_ptr<std::remove_pointer_t<Plan>> plan(made, [destroy](Plan done) {
    const std::scoped_lock guard(planner_mutex());
    destroy(done);
  });
  return [plan, execute] { execute(plan.get()); };
}

}  // namespace

std::function<void()> plan_fft(const FftLines& lines, std::complex<float>* from,
                               std::complex<float>* to) {
  return planned(lines, reinterpret_cast<fftwf_complex*>(from),
                 reinterpret_cast<fftwf_complex*>(to), fftwf_plan_guru64_dft, fftwf_execute,
                 fftwf_destroy_plan);
}

std::function<void()> plan_fft(const FftLines& lines, std::complex<double>* from,
                               std::complex<double>* to) {
  return planned(lines, reinterpret_cast<fftw_complex*>(from), reinterpret_cast<fftw_complex*>(to),
                 fftw_plan_guru64_dft, fftw_execute, fftw_destroy_plan);
}

}  // namespace tessera::detail::cpu
