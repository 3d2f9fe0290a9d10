#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "tessera/tensor/cpu/copy_bytes.h"
#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/rows.h"
#include "tessera/tensor/cpu/streaming.h"
#include "tessera/tensor/detail/region.h"

namespace tessera::detail::cpu {
namespace {

#ifdef __SSE2__
constexpr int64_t kLine = 64;

/// All loads come first, since a load waits for a store to its place in a page.
void stream_line(std::byte* to, const std::byte* from) {
#ifdef __AVX__
  const auto* source = reinterpret_cast<const __m256i*>(from);
  const __m256i low = _mm256_loadu_si256(source);
  const __m256i high = _mm256_loadu_si256(source + 1);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), low);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + 1, high);
#else
  __m128i line[kLine / sizeof(__m128i)];
  std::memcpy(line, from, kLine);
  for (size_t i = 0; i < std::size(line); ++i) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, line[i]);
  }
#endif
}

/// A copy that writes past the caches, and so need not first read the lines that it overwrites.
void stream(std::byte* to, const std::byte* from, int64_t bytes) {
  const int64_t head = -reinterpret_cast<intptr_t>(to) & (kLine - 1);
  const int64_t end = head + (bytes - head) / kLine * kLine;
  std::memcpy(to, from, head);
  for (int64_t i = head; i < end; i += kLine) stream_line(to + i, from + i);
  std::memcpy(to + end, from + end, bytes - end);
}

void finish_streaming() { _mm_sfence(); }
#else
void stream(std::byte* to, const std::byte* from, int64_t bytes) { copy_bytes(to, from, bytes); }

void finish_streaming() {}
#endif

/// Moves some consecutive elements of a region to or from dense memory.
class Packer {
 public:
  Packer(const Region& region, std::byte* dense, bool packing)
      : region_(region),
        dense_(dense),
        dtype_(region.tensor().dtype()),
        item_(item_size(dtype_)),
        packing_(packing) {}

  void move(int64_t first, int64_t count, bool streams) {
    streams_ = streams;
    if (region_.is_dense()) {
      move_row(region_.base() + first * item_, 1, count);
    } else {
      walk(0, region_.base(), region_.numel(), first, first + count);
    }
    if (streams_) finish_streaming();
  }

 private:
  /// Moves the elements [first, last) of the `total` below `base`.
  void walk(size_t depth, std::byte* base, int64_t total, int64_t first, int64_t last) {
    const Region::Level& level = region_.levels()[depth];
    const bool innermost = depth + 1 == region_.levels().size();
    const int64_t each = total / level.indices.size();
    const Run wanted = innermost ? Run{first, last} : Run{first / each, ceil_div(last, each)};
    int64_t before = 0;
    for (const Run run : level.indices) {
      if (before >= wanted.end) break;
      const int64_t begin = std::max(wanted.begin, before);
      const int64_t end = std::min(wanted.end, before + run.size());
      const auto at = [&](int64_t i) {
        return base + (run.begin + i - before) * level.stride * item_;
      };
      if (innermost && begin < end) move_row(at(begin), level.stride, end - begin);
      for (int64_t i = begin; !innermost && i < end; ++i) {
        walk(depth + 1, at(i), each, std::max<int64_t>(first - i * each, 0),
             std::min(last - i * each, each));
      }
      before += run.size();
    }
  }

  void move_row(std::byte* row, int64_t stride, int64_t count) {
    if (stride == 1 && streams_ && count * item_ >= 1024) {
      stream(packing_ ? dense_ : row, packing_ ? row : dense_, count * item_);
    } else if (stride == 1) {
      copy_bytes(packing_ ? dense_ : row, packing_ ? row : dense_, count * item_);
    } else if (packing_) {
      convert(row, dtype_, stride, dense_, dtype_, 1, count);
    } else {
      convert(dense_, dtype_, 1, row, dtype_, stride, count);
    }
    dense_ += count * item_;
  }

  const Region& region_;
  std::byte* dense_;
  DType dtype_;
  int64_t item_;
  bool packing_;
  bool streams_ = false;
};

}  // namespace

void CpuKernels::pack(const Region& from, int64_t first, int64_t count, std::byte* out) const {
  Packer(from, out, true)
      .move(first, count, 2 * count * item_size(from.tensor().dtype()) >= kStreamedBytes);
}

void CpuKernels::unpack(const std::byte* from, const Region& out, int64_t first,
                        int64_t count) const {
  Packer(out, const_cast<std::byte*>(from), false)
      .move(first, count, out.tensor().nbytes() >= kStreamedBytes);
}

void pack_past_caches(const Region& from, int64_t first, int64_t count, std::byte* out) {
  Packer(from, out, true).move(first, count, true);
}

}  // namespace tessera::detail::cpu
