#include "tessera/tensor/cpu/copy_bytes.h"

#include <array>

#include "tessera/tensor/cpu/vector.h"

namespace tessera::detail::cpu {
namespace {

constexpr int64_t kPage = 4096;

/// The C library copies with `rep movsb`, which on Zen 3 is 15 to 30 times slower if the target
/// lies just past the source within a page. Shards of odd sizes land exactly there.
bool lies_just_past(const std::byte* to, const std::byte* from) {
  const uintptr_t lead =
      (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from)) % kPage;
  return lead > 0 && lead < kLineBytes;
}

}  // namespace

void copy_bytes(std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t done = 0;
  if (bytes >= 2 * kLineBytes && lies_just_past(to, from)) {
    done = bytes_to_line(to);
    std::memcpy(to, from, kLineBytes);
    // Several loads before their stores, since a load waits for a store to its place in a page.
    std::array<Vector<uint8_t>, 4> block;
    for (; done + int64_t{sizeof block} <= bytes; done += sizeof block) {
      for (size_t i = 0; i < block.size(); ++i) {
        block[i] = load(reinterpret_cast<const uint8_t*>(from + done) + i * kVectorBytes);
      }
      for (size_t i = 0; i < block.size(); ++i) {
        store<uint8_t>(block[i], reinterpret_cast<uint8_t*>(to + done) + i * kVectorBytes);
      }
    }
  }
  if (done < bytes) std::memmove(to + done, from + done, bytes - done);
}

}  // namespace tessera::detail::cpu
