#include "tessera/moe/detail/expert_layouts.h"

namespace tessera::detail {

ExpertLayouts::ExpertLayouts(const Layout& token_rows, DimLayout experts, DimLayout hidden)
    : mesh_shape(token_rows.mesh_shape()), experts(std::move(experts)), hidden(std::move(hidden)) {
  for (int dim = 0; dim + 1 < token_rows.ndim(); ++dim) {
    const DimLayout& own = token_rows.dims()[dim];
    tokens.push_back(own.keeping(own.mesh_dims() - this->hidden.mesh_dims()));
  }
}

MeshDimSet ExpertLayouts::token_dims() const {
  MeshDimSet dims;
  for (const DimLayout& dim : tokens) dims |= dim.mesh_dims();
  return dims;
}

Layout ExpertLayouts::of_tokens(int64_t width) const {
  std::vector<DimLayout> dims = tokens;
  dims.emplace_back(width);
  return {mesh_shape, std::move(dims), {}};
}

Layout ExpertLayouts::of_token_terms(int64_t width) const {
  return of_tokens(width).with_pending({(experts.mesh_dims() | hidden.mesh_dims()) - token_dims()});
}

Layout ExpertLayouts::of_experts(std::vector<DimLayout> rest) const {
  rest.insert(rest.begin(), experts);
  return {mesh_shape, std::move(rest), {}};
}

Layout ExpertLayouts::of_expert_terms(std::vector<DimLayout> rest) const {
  return of_experts(std::move(rest)).with_pending({token_dims() - experts.mesh_dims()});
}

}  // namespace tessera::detail
