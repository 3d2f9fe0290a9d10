#pragma once

#include <complex>
#include <cstdint>
#include <functional>

namespace tessera::detail::cpu {

/// `count` lines of `n` points in a buffer, with distances in elements.
struct FftLines {
  int64_t n;
  int64_t count;
  int64_t between_points;
  int64_t between_lines;
  bool inverse;
};

/// A function that transforms the lines in `from` to `to`, without dividing by n. One thread calls
/// it. Equal arguments give equal bits on all ranks.
std::function<void()> plan_fft(const FftLines& lines, std::complex<float>* from,
                               std::complex<float>* to);
std::function<void()> plan_fft(const FftLines& lines, std::complex<double>* from,
                               std::complex<double>* to);

}  // namespace tessera::detail::cpu
