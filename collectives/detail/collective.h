#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "tessera/base/reduce_op.h"
#include "tessera/tensor/detail/region.h"

namespace tessera {
class Work;
}

namespace tessera::detail {

/// Flight records store these values.
// clang-format off
enum class CollectiveKind : uint8_t {
  all_reduce, reduce, reduce_scatter,
  broadcast, all_gather, gather, scatter, all_to_all, permute, barrier, send, receive,
  /// The barrier that a rank enters when its program has returned.
  exit,
};
// clang-format on

std::string_view to_string(CollectiveKind kind);

/// What all members must agree on. It has a fixed size and travels with every message.
struct Description {
  Description() = default;
  /// `details` stands for whatever else must be equal, such as uneven counts or layouts.
  Description(CollectiveKind kind, DType dtype, const Shape& shape, uint64_t details = 0);

  bool operator==(const Description&) const = default;
  bool reduces() const { return kind <= CollectiveKind::reduce_scatter; }
  bool is_pairwise() const {
    return kind == CollectiveKind::send || kind == CollectiveKind::receive;
  }

  CollectiveKind kind = CollectiveKind::barrier;
  DType dtype = DType::uint8;
  ReduceOp op = ReduceOp::sum;
  uint8_t ndim = 0;
  int32_t root = -1;
  /// The leading extents, for messages; -1 where members differ. The digest covers all of them.
  std::array<int64_t, 4> extents = {};
  uint64_t digest = 0;
  /// The start of the name of the op that it serves.
  std::array<char, 24> serves = {};
};

/// Whether two ranks mean the same collective, or the two ends of one message.
bool agree(const Description& a, const Description& b);

/// "all_reduce(float32[3, 4], sum) for matmul"
std::string to_string(const Description& description);

/// Data for or from one member of the group.
struct Piece {
  int peer;
  Region region;
};

/// Between regions of one dtype and size.
struct Copy {
  Region from;
  Region to;
};

/// One rank's part in a collective, as back ends get it.
///
/// - All-reduce and broadcast go from the whole of `input` to the whole of `result`.
/// - Reduce and reduce-scatter send terms, the rank's own among them, and reduce into `result`.
/// - The others send and receive pieces. A piece for the rank itself has been copied already, or
///   is among the `copies`. An all-gather leaves the same `result` on every member.
struct Collective {
  Description description;
  Tensor input = {};
  Tensor result = {};
  std::vector<Piece> sends = {};
  std::vector<Piece> receives = {};
  /// Traffic that keeps ranks in step is no payload, and is not reported to the event sinks.
  bool is_control = false;
  /// For a gather or scatter: the elements of each member's piece. Without, it takes no tree.
  std::vector<int64_t> counts = {};
  /// A collective that is still making this one's data, if the back end `can_chain`. This one takes
  /// its place in its queue at once, but reads nothing until that is done. It then makes `copies`.
  const Work* after = nullptr;
  std::vector<Copy> copies = {};

  /// One member's terms of a reduction, or all that is broadcast, gathered or scattered.
  int64_t whole_bytes() const;
  bool is_pairwise() const { return description.is_pairwise(); }
};

}  // namespace tessera::detail
