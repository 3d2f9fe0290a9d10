#pragma once

#include "tessera/search/detail/plan_data.h"
#include "tessera/search/detail/steering.h"

namespace tessera::detail {

/// Redistributes the operands and results that a plan names, and has ops recomputed.
class PlanSteering final : public Steering {
 public:
  PlanSteering(const search::Plan& plan, const ModelOutline& outline, DeviceMesh mesh);

  /// The plan's placements on `mesh`, which holds replicas along its other dims. There are none if
  /// it lacks one of the plan's.
  std::optional<Placements> placements_on(const DeviceMesh& mesh, const Placements& planned) const;

 private:
  using Redistributions = PlanData::Redistributions;

  std::vector<DTensor> run(const OpCall& call, const Position& position) override;
  DTensor place(const Tensor& whole, const Position& position) override;
  void follow(const DTensor& x, const DTensor& moved, const Position& position) override;

  const Redistributions* redistributions_for(const OpCall& call, const Position& position) const;
  /// None if the placements do not suit `x`, whose shape is not the one that they were chosen for.
  std::optional<Layout> target_for(const DTensor& x, const Placements& planned, bool is_as_planned);

  search::Plan plan_;
  const PlanData& data_;
  std::vector<Recomputation> by_block_;
  /// The last layout that each of the plan's placements gave.
  std::map<const Placements*, std::pair<DeviceMesh, Layout>> targets_;
};

}  // namespace tessera::detail
