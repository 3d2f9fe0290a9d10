#pragma once

// What the ops with sliding windows share.

#include "tessera/dtensor/detail/halo.h"
#include "tessera/dtensor/detail/op_plan.h"
#include "tessera/ops/detail/support.h"

namespace tessera::detail {

inline Rule::Dim reaching(Rule::Factor factor, const Reach& reach) {
  Rule::Dim dim(factor);
  dim.reach = reach;
  return dim;
}

/// An operand with its halo, from which a kernel reads parts of its window.
class HaloedOperand {
 public:
  HaloedOperand(const Call& call, int operand)
      : halo_(*call.plan().halos[operand]),
        blocks_(halo_.fetch(call.signature().op, call[operand])) {}

  const Halo::Box& window() const { return halo_.window(); }
  Tensor read(const Halo::Box& box, Scalar fill = 0) const {
    return halo_.read(blocks_, box, fill);
  }

 private:
  const Halo& halo_;
  Halo::Blocks blocks_;
};

/// Windows along one dim: `count` of them, with `fill` for the zeros of the padding.
struct Taps {
  int dim;
  Rule::Sliding window;
  int64_t count;
  Scalar fill = 0;

  void describe(AttributeWriter& writer) const;
};

/// For each k below the windows' size, the element k of every window.
Tensors taps_of(const DTensor& x, const Taps& taps);

}  // namespace tessera::detail
