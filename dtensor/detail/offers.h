#pragma once

#include <vector>

#include "tessera/dtensor/rule.h"
#include "tessera/placements/layout.h"

namespace tessera::detail {

/// For each factor of the rule, the cuts that the operands have along it, without repeats. The
/// engine picks among these and invents none. A pinned operand's are the only ones for its factors.
///
/// For example, with two ranks:
/// - For [a, b], [b] with the shards 0:3 | 3:4 of b in one operand and 0:2 | 2:4 in the other, b
///   gets both layouts as offers, and a gets none.
/// - For [a*b] with a = 2 and b = 3, the shards 0:3 | 3:6 offer 0:1 | 1:2 for a. The shards
///   0:4 | 4:6 are no products, so a is offered in chunks, and one element will move.
/// - For the windows 0:2 and 2:4 of `cat`, each held as 0:1 | 1:2, the offer is 0:1+2:3 | 1:2+3:4,
///   in which nothing moves.
/// - A dim that a factor slides over offers what `factor_following` makes of its cut.
std::vector<std::vector<DimLayout>> collect_offers(const Rule& rule,
                                                   const std::vector<Layout>& operands);

/// The layouts that a factor with these offers can have if exactly `dims` cut it.
std::vector<DimLayout> layouts_along(const std::vector<DimLayout>& offers, MeshDimSet dims,
                                     const Shape& mesh_shape);

/// The dims of a tensor whose factors are laid out as `factors`. An operand gives its `source`: a
/// sliding dim stays as it lies there, since the halo brings what is missing.
std::vector<DimLayout> lay_out_term(const Rule::Term& term, const std::vector<DimLayout>& factors,
                                    const Shape& mesh_shape, const Layout* source = nullptr);

}  // namespace tessera::detail
