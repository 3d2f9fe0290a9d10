#include "tessera/checkpoint/detail/foreseen_size.h"

#include <algorithm>

#include "tessera/checkpoint/detail/snapshot.h"

namespace tessera::detail {
namespace {

/// What an entry of a safetensors header usually takes beside the tensor's name.
constexpr int64_t kHeaderEntryBytes = 66;

/// At most, since some may be empty.
int64_t piece_count(const Layout& layout) {
  int64_t count = 1;
  for (int dim = 0; dim < layout.ndim(); ++dim) {
    count *= std::min(layout.shape()[dim], group_size(layout.mesh_shape(), layout.cut_dims(dim)));
  }
  return count;
}

}  // namespace

ForeseenCheckpoint foresee_checkpoint(const Entries& entries, int ranks) {
  const int64_t index_bytes = std::ssize(index_text(foresee_index(entries)));
  int64_t bytes = index_bytes;
  int64_t all_pieces = 0;
  for (const auto& [name, entry] : entries.tensors) {
    const DTensor& x = entry.tensor;
    const int64_t pieces = piece_count(x.layout());
    bytes += x.numel() * item_size(x.dtype()) + pieces * (std::ssize(name) + kHeaderEntryBytes);
    all_pieces += pieces;
  }
  bytes += std::min<int64_t>(ranks, all_pieces) * piece_table_bytes(std::ssize(entries.tensors));
  return {bytes, index_bytes};
}

}  // namespace tessera::detail
