#pragma once

#include "tessera/search/detail/plan_data.h"
#include "tessera/search/detail/trial.h"

namespace tessera::detail {

/// A plan with its dry run.
struct JudgedPlan {
  PlanData plan;
  DryRunReport report;
};

/// The fastest plan on the trial's mesh whose dry run stays within `most_bytes`, or else the one
/// that needs least memory.
JudgedPlan search_mesh(const Trial& trial, double most_bytes);

/// What takes the memory at the peak, in words.
std::string memory_in_words(const DryRunReport& report);

}  // namespace tessera::detail
