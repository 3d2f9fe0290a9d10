#include "tessera/placements/cost_model.h"

#include <algorithm>
#include <cmath>

#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/placements/hardware.h"

namespace tessera {
namespace {

struct Prices {
  Prices() {
    if (const auto setting = detail::hardware_setting()) take(*setting);
  }

  void take(const Hardware& hardware) {
    named = hardware;
    if (is_set_by_user) return;
    meta = cost_model_of(hardware);
    (hardware.device == Device::cuda ? cuda : cpu) = meta;
  }

  std::optional<Hardware> named;
  bool is_set_by_user = false;
  CostModel cpu;
  CostModel cuda = cost_model_of(load_hardware("h100"));
  CostModel meta;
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

const CostModel& cost_model(Device device) {
  const Prices& own = prices();
  return device == Device::cuda ? own.cuda : device == Device::meta ? own.meta : own.cpu;
}

const CostModel& cost_model() { return cost_model(Device::cpu); }

void set_cost_model(CostModel model) {
  check_link("within_host", model.within_host);
  check_link("between_hosts", model.between_hosts);
  for (const auto& [name, link] : model.by_dim_name) check_link(name, link);
  if (!(model.flops > 0)) {
    detail::fail("set_cost_model: flops is {}; it must be above 0", model.flops);
  }
  if (!(model.half_flops >= 0 && model.memory_bound_flops >= 0)) {
    detail::fail(
        "set_cost_model: half_flops is {} and memory_bound_flops {}; both must be 0 or more",
        model.half_flops, model.memory_bound_flops);
  }
  Prices& own = prices();
  own.cpu = own.cuda = own.meta = std::move(model);
  own.is_set_by_user = true;
  ++own.version;
}

namespace detail {

void set_own_hardware(const Hardware& hardware) {
  prices().take(hardware);
  ++prices().version;
}

const std::optional<Hardware>& own_hardware() { return prices().named; }

double work_rate(const CostModel& model, double work, std::span<const DType> dtypes) {
  // The work of a look-up may come to 2 as well, but its indices are integers.
  const bool is_product = work == kProductWork && std::ranges::all_of(dtypes, is_floating);
  const double special = !is_product                            ? model.memory_bound_flops
                         : std::ranges::all_of(dtypes, is_half) ? model.half_flops
                                                                : 0;
  return special > 0 ? special : model.flops;
}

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
