#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "tessera/base/dtype.h"
#include "tessera/placements/mesh_dim_set.h"
#include "tessera/tensor/device.h"

namespace tessera {

/// What it costs to communicate along a mesh dim.
struct Link {
  /// Seconds for each collective.
  double latency;
  /// Bytes a second that a rank receives.
  double bandwidth;
};

/// The prices by which plans are chosen. They change the traffic, never the result.
struct CostModel {
  Link within_host = {2e-6, 5e9};
  /// For a mesh dim along which some neighbours are on different hosts.
  Link between_hosts = {2e-5, 1e9};
  /// Replaces both for the mesh dims of these names.
  std::map<std::string, Link, std::less<>> by_dim_name = {};
  /// Arithmetic operations a second on one rank.
  double flops = 5e10;
  /// Replaces `flops` for matrix products of half types, unless it is 0.
  double half_flops = 0;
  /// Replaces `flops` for all but matrix products, unless it is 0. Such ops wait for memory, and a
  /// plain pass over one element counts as 16 operations.
  double memory_bound_flops = 0;
};

/// The prices for meshes on `device`: the model that was set, or else those of the hardware that
/// was named for that device, or else those of the preset "h100" on cuda and "cpu" elsewhere.
const CostModel& cost_model(Device device);
/// The prices for meshes on the CPU.
const CostModel& cost_model();
/// Sets the calling rank's model for all devices. All ranks must set the same, or they will plan
/// differently.
void set_cost_model(CostModel model);

/// One link for each mesh dim.
using Links = SmallVector<Link>;

namespace detail {

/// The work of a rule for one element of a plain pass over memory, and for one multiply-add.
constexpr double kPassWork = 16;
constexpr double kProductWork = 2;

/// Operations a second for an op with `work` at each index, on operands of `dtypes`.
double work_rate(const CostModel& model, double work, std::span<const DType> dtypes);

/// Changes whenever the model or the hardware is set, so that cached plans can tell.
uint64_t cost_model_version();

/// Seconds for a collective along `dims` that brings a rank `bytes`, over the worst of their links.
double transfer_seconds(const Links& links, MeshDimSet dims, double bytes);

}  // namespace detail
}  // namespace tessera
