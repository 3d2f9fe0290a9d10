#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "tessera/placements/mesh_dim_set.h"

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
};

const CostModel& cost_model();
/// Sets the calling rank's model. All ranks must set the same, or they will plan differently.
void set_cost_model(CostModel model);

/// One link for each mesh dim.
using Links = SmallVector<Link>;

namespace detail {

/// Changes whenever the model is set, so that cached plans can tell.
uint64_t cost_model_version();

/// Seconds for a collective along `dims` that brings a rank `bytes`, over the worst of their links.
double transfer_seconds(const Links& links, MeshDimSet dims, double bytes);

}  // namespace detail
}  // namespace tessera
