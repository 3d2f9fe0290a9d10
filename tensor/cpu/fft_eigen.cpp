#include <bit>
#include <memory>
#include <numbers>
#include <vector>

#include "tessera/base/detail/format.h"
#include "tessera/tensor/cpu/fft_lines.h"
#include "tessera/tensor/cpu/own_eigen.h"

// It comes after the header that gives Eigen its namespace.
#include <unsupported/Eigen/FFT>

namespace tessera::detail::cpu {
namespace {

/// Eigen's time for a prime factor p of the length grows with p, and not with its logarithm.
constexpr int64_t kLargestDirectFactor = 31;
/// Eigen counts in int, and its plans are keyed by twice the length.
constexpr int64_t kMostPoints = int64_t{1} << 28;

bool has_large_factor(int64_t n) {
  for (int64_t factor = 2; factor <= kLargestDirectFactor; ++factor) {
    while (n % factor == 0) n /= factor;
  }
  return n > 1;
}

/// Transforms one dense line. A length with a large prime factor goes by Bluestein's way: since
/// 2jk = j^2 + k^2 - (k - j)^2, the transform is a convolution with the chirp exp(i pi j^2 / n),
/// which is padded to a power of two and done by transforms of that length.
template <class T>
class LineTransform {
 public:
  using Complex = std::complex<T>;

  LineTransform(int64_t n, bool inverse) : n_(n), inverse_(inverse) {
    if (n > kMostPoints) fail("fft: {} points along a dim are more than 2^28; build with FFTW", n);
    engine_.SetFlag(Eigen::FFT<T>::Unscaled);
    if (!has_large_factor(n)) return;
    const auto padded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * n - 1)));
    signal_.resize(padded);
    spectrum_.resize(padded);
    filter_.resize(padded);
    for (int64_t j = 0; j < n; ++j) {
      const double turns = static_cast<double>(j * j % (2 * n)) / static_cast<double>(n);
      chirp_.emplace_back(std::polar(1.0, (inverse ? 1 : -1) * std::numbers::pi * turns));
      signal_[j] = signal_[(padded - j) % padded] = std::conj(chirp_[j]) / static_cast<T>(padded);
    }
    engine_.fwd(filter_.data(), signal_.data(), padded);
  }

  void operator()(const Complex* from, Complex* to) {
    if (n_ == 1) {
      *to = *from;
    } else if (chirp_.empty()) {
      inverse_ ? engine_.inv(to, from, n_) : engine_.fwd(to, from, n_);
    } else {
      convolve_with_chirp(from, to);
    }
  }

 private:
  void convolve_with_chirp(const Complex* from, Complex* to) {
    const int64_t padded = std::ssize(signal_);
    for (int64_t j = 0; j < padded; ++j) signal_[j] = j < n_ ? from[j] * chirp_[j] : Complex();
    engine_.fwd(spectrum_.data(), signal_.data(), padded);
    for (int64_t k = 0; k < padded; ++k) spectrum_[k] *= filter_[k];
    engine_.inv(signal_.data(), spectrum_.data(), padded);
    for (int64_t k = 0; k < n_; ++k) to[k] = signal_[k] * chirp_[k];
  }

  int64_t n_;
  bool inverse_;
  Eigen::FFT<T> engine_;
  std::vector<Complex> chirp_;
  std::vector<Complex> filter_;
  std::vector<Complex> signal_;
  std::vector<Complex> spectrum_;
};

template <class T>
std::function<void()> plan_lines(const FftLines& lines, std::complex<T>* from,
                                 std::complex<T>* to) {
  const auto transform = std::make_shared<LineTransform<T>>(lines.n, lines.inverse);
  const int64_t n = lines.n;
  const int64_t step = lines.between_points;
  return [=, dense = std::vector<std::complex<T>>(step > 1 ? 2 * n : 0)]() mutable {
    for (int64_t line = 0; line < lines.count; ++line) {
      const int64_t first = line * lines.between_lines;
      if (step == 1) {
        (*transform)(from + first, to + first);
        continue;
      }
      for (int64_t i = 0; i < n; ++i) dense[i] = from[first + i * step];
      (*transform)(dense.data(), dense.data() + n);
      for (int64_t i = 0; i < n; ++i) to[first + i * step] = dense[n + i];
    }
  };
}

}  // namespace

std::function<void()> plan_fft(const FftLines& lines, std::complex<float>* from,
                               std::complex<float>* to) {
  return plan_lines(lines, from, to);
}

std::function<void()> plan_fft(const FftLines& lines, std::complex<double>* from,
                               std::complex<double>* to) {
  return plan_lines(lines, from, to);
}

}  // namespace tessera::detail::cpu
