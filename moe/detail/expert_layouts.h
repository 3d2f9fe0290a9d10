#pragma once

#include <vector>

#include "tessera/placements/layout.h"

namespace tessera::detail {

/// How tokens and experts lie while tokens are routed. Along a mesh dim that cuts both, tokens
/// travel. Along one that cuts only the experts or their hidden units, each rank works on the
/// tokens that it has, and gives a term of a sum.
struct ExpertLayouts {
  /// The last dim of `token_rows` is gathered, and so is any cut along the mesh dims of `hidden`.
  ExpertLayouts(const Layout& token_rows, DimLayout experts, DimLayout hidden = DimLayout());

  MeshDimSet token_dims() const;
  MeshDimSet travel_dims() const { return token_dims() & experts.mesh_dims(); }

  /// Of a tensor with a row for each token, and of the terms of one that the experts have made.
  Layout of_tokens(int64_t width) const;
  Layout of_token_terms(int64_t width) const;
  /// Of a tensor with `rest` for each expert, and of the terms of its gradient.
  Layout of_experts(std::vector<DimLayout> rest) const;
  Layout of_expert_terms(std::vector<DimLayout> rest) const;

  Shape mesh_shape;
  std::vector<DimLayout> tokens;
  DimLayout experts;
  DimLayout hidden;
};

}  // namespace tessera::detail
