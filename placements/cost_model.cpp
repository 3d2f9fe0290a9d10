#include "tessera/placements/cost_model.h"

#include <cmath>

#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"

namespace tessera {
namespace {

struct Prices {
  CostModel model;
  uint64_t version = 0;
};

Prices& prices() { return RankContext::current().state<Prices>(); }

void check_link(std::string_view name, const Link& link) {
  if (!std::isfinite(link.latency) || link.latency < 0 || !std::isfinite(link.bandwidth) ||
      link.bandwidth <= 0) {
    detail::fail(
        "set_cost_model: {} has latency {} and bandwidth {}; both must be finite, the first at "
        "least 0 and the second above 0",
        name, link.latency, link.bandwidth);
  }
}

}  // namespace

const CostModel& cost_model() { return prices().model; }

void set_cost_model(CostModel model) {
  check_link("within_host", model.within_host);
  check_link("between_hosts", model.between_hosts);
  for (const auto& [name, link] : model.by_dim_name) check_link(name, link);
  if (!(model.flops > 0)) {
    detail::fail("set_cost_model: flops is {}; it must be above 0", model.flops);
  }
  prices() = {std::move(model), prices().version + 1};
}

namespace detail {

uint64_t cost_model_version() { return prices().version; }

double transfer_seconds(const Links& links, MeshDimSet dims, double bytes) {
  double latency = 0;
  double seconds = 0;
  for (const int dim : dims.list()) {
    latency = std::max(latency, links[dim].latency);
    seconds = std::max(seconds, bytes / links[dim].bandwidth);
  }
  return latency + seconds;
}

}  // namespace detail
}  // namespace tessera
