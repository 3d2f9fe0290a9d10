#pragma once

#include "tessera/tessera.h"

#include "tests/support/dice.h"
#include "tests/support/testing.h"

namespace tessera::testing {

/// In float64, and the same on every mesh.
inline DTensor field(const Shape& shape, uint64_t seed, const DeviceMesh& mesh,
                     const Placements& placements = {}) {
  manual_seed(seed);
  return to(randn(shape, mesh, placements), DType::float64);
}

/// Mostly cuts of any of `ndim` dims, some of them in zigzag.
inline Placements any_cuts(Dice& dice, const DeviceMesh& mesh, int ndim) {
  Placements placements;
  for (int i = 0; i < mesh.ndim(); ++i) {
    const auto dim = static_cast<int>(dice.below(ndim + 1));
    placements.push_back(dim == ndim          ? Placement()
                         : dice.below(5) == 0 ? Shard(dim, Split::zigzag())
                                              : Shard(dim));
  }
  return placements;
}

/// All values on this rank; complex ones as pairs.
inline Tensor values_of(const DTensor& x) {
  const Tensor all = x.detach().full_tensor().local().to(Device::cpu);
  return is_complex(all.dtype()) ? all.view_as_real() : all;
}

}  // namespace tessera::testing
