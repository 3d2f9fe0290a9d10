#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "tessera/tensor/cpu/vector.h"

namespace tessera::detail::cpu {

/// Copies rows past the caches, and so need not first read the lines that it overwrites. Only whole
/// lines go that way, so the end of a row waits to see whether the next one completes its line.
class StreamWriter {
 public:
  /// Of at least `kLineBytes` bytes. All rows come from one buffer.
  void write(std::byte* to, const std::byte* from, int64_t bytes) {
    const int64_t head = bytes_to_line(to);
    if (held_ > 0 && to == held_for_ + held_) {
      std::memcpy(&line_[held_], from, head);
      write_line(held_for_, line_.data());
    } else {
      write_held();
      std::memcpy(to, from, head);
    }
    const int64_t end = head + (bytes - head) / kLineBytes * kLineBytes;
    // The processor's own prefetching starts anew at each row and page, which short rows feel.
    const int64_t next_row = last_from_ && bytes <= kShortRow ? from - last_from_ : 0;
    last_from_ = from;
    for (int64_t i = head; i < end; i += kLineBytes) {
      __builtin_prefetch(from + next_row + i);
      write_line(to + i, from + i);
    }
    held_for_ = to + end;
    held_ = bytes - end;
    std::memcpy(line_.data(), from + end, held_);
  }

  /// Until this, the rows may be incomplete, and other cores may not see them.
  void finish() {
    write_held();
#ifdef __SSE2__
    _mm_sfence();
#endif
  }

 private:
  static constexpr int64_t kShortRow = 16 << 10;

  void write_held() {
    if (held_ > 0) std::memcpy(held_for_, line_.data(), held_);
    held_ = 0;
  }

  /// All loads come first, since a load waits for a store to its place in a page.
  static void write_line(std::byte* to, const std::byte* from) {
#if defined(__AVX__)
    const auto* source = reinterpret_cast<const __m256i*>(from);
    const __m256i low = _mm256_loadu_si256(source);
    const __m256i high = _mm256_loadu_si256(source + 1);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), low);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + 1, high);
#elif defined(__SSE2__)
    __m128i parts[kLineBytes / sizeof(__m128i)];
    std::memcpy(parts, from, kLineBytes);
    for (size_t i = 0; i < std::size(parts); ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, parts[i]);
    }
#else
    std::memcpy(to, from, kLineBytes);
#endif
  }

  std::array<std::byte, kLineBytes> line_;
  std::byte* held_for_ = nullptr;
  int64_t held_ = 0;
  const std::byte* last_from_ = nullptr;
};

}  // namespace tessera::detail::cpu
