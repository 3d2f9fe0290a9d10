#pragma once

#include <vector>

#include "tessera/dtensor/rule.h"
#include "tessera/placements/cost_model.h"
#include "tessera/placements/layout.h"

namespace tessera::detail {

/// One valid way to run a call.
struct Candidate {
  std::vector<DimLayout> factors;
  std::vector<Layout> operands;
  std::vector<Layout> results;
  bool communicates = false;
  /// The redistributions, each rank's work, and a reduction that is left pending.
  double seconds = 0;
  /// Strict mode holds for so many of the first operands.
  size_t strict_operands = SIZE_MAX;
  /// What an op's own planner has for its kernel.
  std::shared_ptr<const void> schedule = {};
};

/// Whether an operand has a cut that the rule's kernel cannot take, and that is worth keeping: it
/// is the first operand's, or runs along mesh dims which that one does not use.
bool cuts_a_whole_factor(const Rule& rule, const std::vector<Layout>& operands);

/// Chooses the layouts for a call whose operands lie as `operands`: the cheapest candidate that
/// needs no communication now, or else the cheapest. It uses only what all ranks know, in a fixed
/// order, so they all choose alike. In `strict` mode the guards of the
/// rule's permissions do not apply. `all`, if given, receives every candidate.
Candidate propagate(const Rule& rule, const Signature& call, const std::vector<Layout>& operands,
                    const Links& links, Device device, bool strict,
                    std::vector<Candidate>* all = nullptr);

}  // namespace tessera::detail
