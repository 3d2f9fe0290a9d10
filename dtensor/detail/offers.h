#pragma once

#include <vector>

#include "tessera/dtensor/rule.h"
#include "tessera/placements/layout.h"

namespace tessera::detail {

/// For each factor of the rule, the cuts that the operands have along it, without repeats. The
/// engine picks among these and invents none. A pinned operand's are the only ones for its factors.
std::vector<std::vector<DimLayout>> collect_offers(const Rule& rule,
                                                   const std::vector<Layout>& operands);

/// The layouts that a factor with these offers can have if exactly `dims` cut it.
std::vector<DimLayout> layouts_along(const std::vector<DimLayout>& offers, MeshDimSet dims,
                                     const Shape& mesh_shape);

/// The dims of a tensor whose factors are laid out as `factors`.
std::vector<DimLayout> lay_out_term(const Rule::Term& term, const std::vector<DimLayout>& factors);

}  // namespace tessera::detail
