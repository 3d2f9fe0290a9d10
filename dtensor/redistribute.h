#pragma once

#include <memory>

#include "tessera/base/handle.h"
#include "tessera/dtensor/dtensor.h"
#include "tessera/placements/planner.h"

namespace tessera {

/// A redistribution under way. Its source may change or go meanwhile.
class [[nodiscard]] PendingDTensor {
 public:
  /// The result. On a GPU, all collectives of the plan but the first start here.
  DTensor wait();
  /// Whether the collectives that have been started have ended.
  bool done();

 private:
  friend class DTensor;
  friend PendingDTensor redistribute_async(const DTensor& x, const DeviceMesh& mesh,
                                           const Placements& placements);
  struct State;

  PendingDTensor(const DTensor& source, const DeviceMesh& target, const Layout& layout,
                 std::shared_ptr<const Placements> given = nullptr);

  static constexpr char kType[] = "PendingDTensor";
  detail::Handle<State, kType> state_;
};

/// Starts `x.redistribute(...)`, which then goes on while the rank computes.
PendingDTensor redistribute_async(const DTensor& x, const Placements& placements);
PendingDTensor redistribute_async(const DTensor& x, const DeviceMesh& mesh,
                                  const Placements& placements);

/// What `x.redistribute(placements)` would do. Local.
RedistributionPlan plan_redistribution(const DTensor& x, const Placements& placements);

}  // namespace tessera
