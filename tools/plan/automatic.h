#pragma once

#include "tools/plan/search.h"

namespace tessera::tools {

/// The best searched plan, with no pipeline and with those of the best hand plans, whose
/// micro-batches it takes. `by_hand` may be empty. It throws if none fits.
Outcome search_automatically(const PlannedJob& job, const Constraints& given,
                             std::vector<Outcome> by_hand);

/// The same on one mesh, whose dims have any names. One called "pp" holds the stages.
Outcome search_automatically(const PlannedJob& job, const Constraints& given,
                             const std::string& mesh);

}  // namespace tessera::tools
