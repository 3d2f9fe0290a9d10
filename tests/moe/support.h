#pragma once

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {

using Tensors = std::vector<DTensor>;

/// The same on every mesh, in float64.
inline DTensor seeded_leaf(const Shape& shape, uint64_t seed, const DeviceMesh& mesh,
                           const Placements& placements = {}) {
  manual_seed(seed);
  return to(randn(shape, mesh, placements), DType::float64).requires_grad();
}

inline Tensor all_of(const DTensor& x) { return x.detach().full_tensor().local(); }

/// Every expert answers for every token, and `factors`, [..., experts], weigh the answers.
inline DTensor dense_experts(const DTensor& x, const DTensor& factors, const DTensor& gate_up,
                             const DTensor& down) {
  DTensor y = zeros_like(x);
  for (int64_t expert = 0; expert < down.size(0); ++expert) {
    const Tensors halves = chunk(linear(x, gate_up[expert]), 2, -1);
    y = y + linear(silu(halves[0]) * halves[1], down[expert]) * narrow(factors, -1, expert, 1);
  }
  return y;
}

/// From `weights` for the `chosen` experts to a factor for every expert.
inline DTensor dense_factors(const DTensor& chosen, const DTensor& weights, int64_t experts) {
  return sum((unsqueeze(chosen, -1) == arange(experts, chosen.mesh())) * unsqueeze(weights, -1),
             -2);
}

/// `y`, and the gradients by `inputs` of a loss that tells its elements apart.
inline std::vector<Tensor> with_gradients(const DTensor& y, const Tensors& inputs) {
  std::vector<Tensor> all = {all_of(y)};
  for (const DTensor& gradient : grad(sum(sin(y + 1)), inputs)) all.push_back(all_of(gradient));
  return all;
}

inline void check_close(const std::vector<Tensor>& found, const std::vector<Tensor>& wanted,
                        double most = 1e-9) {
  REQUIRE_EQ(found.size(), wanted.size());
  for (size_t i = 0; i < found.size(); ++i) {
    INFO("tensor ", i);
    CHECK_LT(distance(found[i], wanted[i]), most);
  }
}

}  // namespace tessera::testing
