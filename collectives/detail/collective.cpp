#include "tessera/collectives/detail/collective.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"
#include "tessera/base/rank_context.h"

namespace tessera::detail {

std::string_view to_string(CollectiveKind kind) {
  constexpr std::array<std::string_view, 13> kNames = {
      "all_reduce", "reduce",  "reduce_scatter", "broadcast", "all_gather", "gather", "scatter",
      "all_to_all", "permute", "barrier",        "send",      "receive",    "exit"};
  return kNames.at(static_cast<size_t>(kind));
}

Description::Description(CollectiveKind kind, DType dtype, const Shape& shape, uint64_t details)
    : kind(kind),
      dtype(dtype),
      ndim(static_cast<uint8_t>(shape.size())),
      digest(mix_all(details, shape)) {
  std::copy_n(shape.begin(), std::min<size_t>(shape.size(), extents.size()), extents.begin());
  RankContext::current().current_op.copy(serves.data(), serves.size() - 1);
}

int64_t Collective::whole_bytes() const {
  int64_t count = 0;
  switch (description.kind) {
    case CollectiveKind::all_reduce:
    case CollectiveKind::broadcast:
    case CollectiveKind::all_gather:
      return result.nbytes();
    case CollectiveKind::reduce:
    case CollectiveKind::reduce_scatter:
      for (const Piece& term : sends) count += term.region.numel();
      break;
    default:
      for (const int64_t each : counts) count += each;
  }
  return count * item_size(description.dtype);
}

bool agree(const Description& a, const Description& b) {
  if (a.kind == b.kind || !a.is_pairwise() || !b.is_pairwise()) return a == b;
  Description other_end = a;
  other_end.kind = b.kind;
  other_end.serves = b.serves;
  return other_end == b;
}

std::string to_string(const Description& description) {
  if (description.kind == CollectiveKind::exit) return "the end of its program";
  std::string line(to_string(description.kind));
  if (description.kind != CollectiveKind::barrier) {
    std::vector<std::string> extents;
    for (size_t i = 0; i < std::min<size_t>(description.ndim, description.extents.size()); ++i) {
      extents.push_back(description.extents[i] < 0 ? "*" : std::to_string(description.extents[i]));
    }
    if (description.ndim > extents.size()) extents.emplace_back("...");
    line += text("({}[{}]", description.dtype, join(extents));
    if (description.reduces()) line += text(", {}", description.op);
    if (description.root >= 0) line += text(", root {}", description.root);
    line += ")";
  }
  return description.serves[0] == '\0' ? line : text("{} for {}", line, description.serves.data());
}

}  // namespace tessera::detail
