// Lines are transformed a block at a time, in buffers that stay in the cache. So a line whose
// points lie far apart is still read and written in whole cache lines.

#include <algorithm>
#include <vector>

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/fft_lines.h"
#include "tessera/tensor/cpu/parallel.h"

namespace tessera::detail::cpu {
namespace {

constexpr int64_t kMostRows = 4;
constexpr int64_t kMostColumns = 32;
/// Keeps the points of a column from being a power of two apart, and so from sharing cache sets.
constexpr int64_t kPitchPadding = 4;
constexpr int64_t kRowsAhead = 6;
constexpr int64_t kCacheLineBytes = 64;
constexpr int64_t kMostBlockPoints = 1 << 16;

template <class T>
void copy_scaled(const std::complex<T>* from, int64_t count, T scale, std::complex<T>* to) {
  const T* source = reinterpret_cast<const T*>(from);
  T* target = reinterpret_cast<T*>(to);
  for (int64_t i = 0; i < 2 * count; ++i) target[i] = source[i] * scale;
}

template <class T>
void fft_as(const Tensor& x, bool inverse, T scale, const Tensor& out) {
  using Complex = std::complex<T>;
  const int64_t n = x.size(1);
  const int64_t inner = x.size(2);
  const bool interleaved = inner > 1;
  // Neighbouring lines are those of one matrix if they are its columns, and else all.
  const int64_t neighbours = interleaved ? inner : x.size(0);
  const int64_t width =
      std::min(std::clamp<int64_t>(kMostBlockPoints / n, 1, interleaved ? kMostColumns : kMostRows),
               neighbours);
  const int64_t pitch = width == kMostColumns ? width + kPitchPadding : width;
  const int64_t blocks_in_matrix = ceil_div(neighbours, width);
  const int64_t blocks = interleaved ? x.size(0) * blocks_in_matrix : blocks_in_matrix;
  const int threads = static_cast<int>(std::min<int64_t>(threads_for(8 * x.numel()), blocks));

  std::vector<Tensor> buffers;
  std::vector<std::function<void()>> plans;
  for (int t = 0; t < threads; ++t) {
    const Tensor& from = buffers.emplace_back(Tensor::zeros({pitch * n}, x.dtype()));
    Complex* source = output<Complex>(from);
    const Tensor& to = buffers.emplace_back(Tensor::empty({pitch * n}, x.dtype()));
    plans.push_back(plan_fft({n, width, interleaved ? pitch : 1, interleaved ? 1 : n, inverse},
                             source, output<Complex>(to)));
  }
  on_threads(threads, [&](int t) {
    auto* from = output<Complex>(buffers[2 * t]);
    const auto* to = input<Complex>(buffers[2 * t + 1]);
    for (int64_t block = blocks * t / threads; block < blocks * (t + 1) / threads; ++block) {
      const int64_t first = block % blocks_in_matrix * width;
      const int64_t lines = std::min(width, neighbours - first);
      const int64_t start = interleaved ? block / blocks_in_matrix * n * inner + first : first * n;
      const int64_t rows = interleaved ? n : 1;
      const int64_t each = interleaved ? lines : lines * n;
      const Complex* source = input<Complex>(x) + start;
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < each && row + kRowsAhead < rows;
             i += kCacheLineBytes / sizeof(Complex))
          __builtin_prefetch(source + (row + kRowsAhead) * inner + i);
        copy_scaled(source + row * inner, each, T(1), from + row * pitch);
      }
      plans[t]();
      Complex* target = output<Complex>(out) + start;
      for (int64_t row = 0; row < rows; ++row)
        copy_scaled(to + row * pitch, each, scale, target + row * inner);
    }
  });
}

}  // namespace

void CpuKernels::fft(const Tensor& x, bool inverse, double scale, const Tensor& out) const {
  with_float_type(real_type(x.dtype()),
                  [&]<class T>(T) { fft_as<T>(x, inverse, static_cast<T>(scale), out); });
}

}  // namespace tessera::detail::cpu
