#include "tessera/inspect/detail/collective_time.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "tessera/base/detail/hash.h"
#include "tessera/collectives/detail/gradient_sums.h"
#include "tessera/collectives/messages/choice.h"

namespace tessera::detail {
namespace {

CollectiveKind kind_named(std::string_view name) {
  int kind = 0;
  while (to_string(static_cast<CollectiveKind>(kind)) != name) ++kind;
  return static_cast<CollectiveKind>(kind);
}

}  // namespace

double CollectiveTime::seconds_for(const CollectiveEvent& collective) {
  if (collective.peer >= 0) {
    const std::array ends = {rank_, collective.peer};
    return direct(spread_of(ends), static_cast<double>(collective.received_bytes));
  }
  if (collective.ranks.size() == 1) return 0;
  const Spread& group = spread_of(collective.ranks);
  // A barrier has no tensor, and so stays on the host.
  return hardware_.device == Device::cuda && collective.name != "barrier"
             ? on_gpus(collective, group)
             : on_cpus(collective, group);
}

const CollectiveTime::Spread& CollectiveTime::spread_of(std::span<const int> ranks) {
  const uint64_t key = mix_all(0, ranks);
  if (const auto known = spreads_.find(key); known != spreads_.end()) return known->second;
  std::vector<int> hosts(ranks.begin(), ranks.end());
  for (int& rank : hosts) rank /= hardware_.ranks_per_host;
  Spread spread{MemberTree(hosts), static_cast<int>(std::set(hosts.begin(), hosts.end()).size()),
                static_cast<int>(std::ranges::count(hosts, rank_ / hardware_.ranks_per_host))};
  return spreads_.emplace(key, std::move(spread)).first->second;
}

double CollectiveTime::transfer(bool crosses_hosts, double bytes) const {
  const Link& link = crosses_hosts ? hardware_.between_hosts : hardware_.within_host;
  return bytes / link.bandwidth / hardware_.efficiency;
}

double CollectiveTime::latency(bool crosses_hosts) const {
  return (crosses_hosts ? hardware_.between_hosts : hardware_.within_host).latency;
}

double CollectiveTime::direct(const Spread& group, double bytes) const {
  const double size = group.tree.size();
  const double far = bytes * (size - group.near) / (size - 1);
  return latency(group.hosts > 1) + std::max(transfer(true, far), transfer(false, bytes - far));
}

double CollectiveTime::on_cpus(const CollectiveEvent& collective, const Spread& group) const {
  const CollectiveKind kind = kind_named(collective.name);
  const int64_t whole = collective.whole_bytes;
  if (choose_algorithm(kind, group.tree, whole) == Algorithm::direct) {
    const bool gets_all_terms = kind == CollectiveKind::all_reduce;
    return direct(group, static_cast<double>(gets_all_terms ? whole * (group.tree.size() - 1)
                                                            : collective.received_bytes));
  }
  double seconds = 0;
  for (const Hop hop :
       longest_path(kind, group.tree, whole, collective.rounds && is_half(collective.dtype))) {
    seconds += latency(hop.crosses_hosts) + transfer(hop.crosses_hosts, hop.bytes);
  }
  return seconds;
}

double CollectiveTime::on_gpus(const CollectiveEvent& collective, const Spread& group) const {
  const CollectiveKind kind = kind_named(collective.name);
  const double size = group.tree.size();
  const bool is_widened =
      collective.rounds && is_half(collective.dtype) && size > most_members_for_halves();
  const double whole = static_cast<double>(collective.whole_bytes) * (is_widened ? 2 : 1);
  const bool crosses = group.hosts > 1;
  // NCCL runs a ring or a tree through each of a host's ports, and pipelines the data along them.
  const auto pipelined = [&](double bytes) {
    return std::max(crosses ? transfer(true, bytes / group.near) : 0,
                    group.near > 1 ? transfer(false, bytes) : 0);
  };
  const double lap = (size - group.hosts) * latency(false) + (group.hosts - 1) * latency(true);
  const double ring = lap + pipelined(whole * (size - 1) / size);
  switch (kind) {
    case CollectiveKind::all_gather:
    case CollectiveKind::reduce_scatter:
      return ring;
    case CollectiveKind::broadcast:
      return lap + pipelined(whole);
    case CollectiveKind::all_reduce: {
      // The tree is a chain within each host, and a pair of binary trees across them.
      const double climb =
          (group.near - 1) * latency(false) + std::ceil(std::log2(group.hosts)) * latency(true);
      return std::min(2 * ring, 2 * climb + pipelined(2 * whole));
    }
    default:
      return direct(group, static_cast<double>(collective.received_bytes));
  }
}

}  // namespace tessera::detail
