#include "tessera/collectives/detail/finite.h"

#include <cmath>

#include "tessera/collectives/detail/rank_list.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail {
namespace {

bool may_pass(double value, const Description& description) {
  if (std::isfinite(value)) return true;
  return std::isinf(value) && description.reduces() &&
         description.op == (value < 0 ? ReduceOp::max : ReduceOp::min);
}

/// The first value that may not pass, or else zero.
double first_offender(const Region& region, const Description& description) {
  constexpr int64_t kChunk = 1 << 16;
  for (int64_t first = 0; first < region.numel(); first += kChunk) {
    const int64_t count = std::min(kChunk, region.numel() - first);
    const Tensor chunk = Tensor::empty({count}, description.dtype, region.tensor().device());
    kernels(chunk)->pack(region, first, count, output_bytes(chunk));
    const Tensor reals = is_complex(chunk.dtype()) ? chunk.view_as_real() : chunk;
    for (const double value : reals.to_vector<double>()) {
      if (!may_pass(value, description)) return value;
    }
  }
  return 0;
}

}  // namespace

void check_finite(const Collective& collective, int member, const std::vector<int>& ranks) {
  const Description& description = collective.description;
  if (!is_inexact(description.dtype) || collective.is_control) return;
  const auto check = [&](const Region& region) {
    const double value = first_offender(region, description);
    if (value == 0) return;
    fail(
        "{}: rank {} passes {} to the group {}; look at what it computed before, or turn "
        "TESSERA_CHECK_FINITE off",
        description, ranks[member],
        std::isnan(value) ? "NaN"
        : value > 0       ? "infinity"
                          : "-infinity",
        describe_ranks(ranks));
  };
  if (description.kind == CollectiveKind::all_reduce ||
      (description.kind == CollectiveKind::broadcast && description.root == member)) {
    check(Region(collective.input));
  }
  for (const Piece& piece : collective.sends) {
    check(piece.region);
    // It sends the same to all.
    if (description.kind == CollectiveKind::all_gather) break;
  }
}

}  // namespace tessera::detail
