#include "tessera/models/detail/rotation.h"

#include <cmath>
#include <numbers>

#include "tessera/ops/ops.h"

namespace tessera::detail {
namespace {

using models::Rope;

constexpr double kTurn = 2 * std::numbers::pi;

/// For each pair, from 0 where yarn leaves it alone to 1 where it slows it fully.
DTensor yarn_shares(const Rope& rope, const DTensor& pairs) {
  const auto dims = static_cast<double>(2 * pairs.numel());
  const auto pair_that_makes = [&](double turns) {
    return dims * std::log(static_cast<double>(rope.original_context) / (turns * kTurn)) /
           (2 * std::log(rope.theta));
  };
  const double fast = pair_that_makes(rope.high_turns);
  const double slow = pair_that_makes(rope.low_turns);
  const double first = std::max(rope.truncates ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.truncates ? std::ceil(slow) : slow, dims - 1);
  return clamp((pairs - first) / (last == first ? 0.001 : last - first), 0, 1);
}

/// The same for llama3.
DTensor llama3_shares(const Rope& rope, const DTensor& frequencies) {
  const DTensor turns = frequencies * (static_cast<double>(rope.original_context) / kTurn);
  return clamp((rope.high_turns - turns) / std::max(rope.high_turns - rope.low_turns, 1e-20), 0, 1);
}

/// The angle by which each pair turns from one position to the next.
DTensor frequencies_of(const Rope& rope, int64_t dims, const DeviceMesh& mesh) {
  const DTensor firsts = arange(0, dims, 2, mesh);
  const DTensor plain = reciprocal(pow(rope.theta, firsts / dims));
  if (rope.scaling == Rope::Scaling::none) return plain;
  const DTensor slowed = plain / rope.factor;
  if (rope.scaling == Rope::Scaling::linear) return slowed;
  return lerp(plain, slowed,
              rope.scaling == Rope::Scaling::yarn ? yarn_shares(rope, firsts / 2)
                                                  : llama3_shares(rope, plain));
}

}  // namespace

Rotation::Rotation(const Rope& rope, int64_t depth, const DTensor& positions) {
  const DTensor for_all_heads = positions.ndim() == 2 ? unsqueeze(positions, 1) : positions;
  const DTensor angles = unsqueeze(for_all_heads, -1) *
                         frequencies_of(rope, rope.dims.value_or(depth), positions.mesh());
  cosines_ = rope.gain == 1 ? cos(angles) : cos(angles) * rope.gain;
  sines_ = rope.gain == 1 ? sin(angles) : sin(angles) * rope.gain;
}

DTensor Rotation::operator()(const DTensor& x) const {
  if (!cosines_.defined()) return x;
  const int64_t turned = 2 * cosines_.size(-1);
  if (turned == x.size(-1)) return rotary_embedding(x, cosines_, sines_);
  const std::vector<DTensor> parts = split(x, {turned, x.size(-1) - turned}, -1);
  return cat({rotary_embedding(parts[0], cosines_, sines_), parts[1]}, -1);
}

}  // namespace tessera::detail
