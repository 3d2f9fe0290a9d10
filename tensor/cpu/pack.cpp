#include "tessera/tensor/cpu/copy_bytes.h"
#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/rows.h"
#include "tessera/tensor/cpu/stream_writer.h"
#include "tessera/tensor/cpu/streaming.h"
#include "tessera/tensor/detail/region.h"

namespace tessera::detail::cpu {
namespace {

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
    if (streams_) writer_.finish();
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
      writer_.write(packing_ ? dense_ : row, packing_ ? row : dense_, count * item_);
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
  StreamWriter writer_;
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
