#pragma once

#include "tessera/search/detail/forecast.h"

namespace tessera::detail {

/// The plan for these choices, without an estimate. It names only the redistributions that the
/// engine would not make by itself.
PlanData write_plan(const StepGraph& graph, const ModelOutline& outline, const Choices& choices,
                    const Assignment& states, const Forecast::Recomputed& recomputed,
                    const std::vector<MeshDim>& mesh, Prices& prices);

}  // namespace tessera::detail
