#include "tessera/checkpoint/detail/checksum.h"

#include <cstring>

namespace tessera::detail {
namespace {

template <class Bits>
uint64_t sum_stretch(const std::byte* data, Run positions) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < positions.size(); ++i) {
    Bits bits;
    std::memcpy(&bits, data + i * sizeof(Bits), sizeof(Bits));
    sum += hash_element(positions.begin + i, bits);
  }
  return sum;
}

/// Walks over the selected elements in row-major order.
struct Summer {
  uint64_t stretch(Run positions) {
    const std::byte* data = next;
    next += positions.size() * item;
    if (item == 1) return sum_stretch<uint8_t>(data, positions);
    if (item == 2) return sum_stretch<uint16_t>(data, positions);
    if (item == 4) return sum_stretch<uint32_t>(data, positions);
    if (item == 16) return sum_stretch<uint64_t>(data, {2 * positions.begin, 2 * positions.end});
    return sum_stretch<uint64_t>(data, positions);
  }

  uint64_t walk(int dim, int64_t outer) {
    const int64_t base = outer * whole[dim];
    uint64_t sum = 0;
    for (const Run run : indices[dim]) {
      if (dim == whole.size() - 1) {
        sum += stretch({base + run.begin, base + run.end});
      } else {
        for (int64_t i = run.begin; i < run.end; ++i) sum += walk(dim + 1, base + i);
      }
    }
    return sum;
  }

  const Selection& indices;
  const Shape& whole;
  int64_t item;
  const std::byte* next;
};

}  // namespace

uint64_t checksum(const Tensor& part, const Selection& indices, const Shape& whole) {
  if (part.numel() == 0) return 0;
  Summer summer{indices, whole, item_size(part.dtype()), part.bytes()};
  return indices.empty() ? summer.stretch({0, 1}) : summer.walk(0, 0);
}

uint64_t checksum(std::string_view bytes) {
  return sum_stretch<uint8_t>(reinterpret_cast<const std::byte*>(bytes.data()),
                              {0, std::ssize(bytes)});
}

}  // namespace tessera::detail
