#include "tessera/inspect/detail/work_ledger.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace tessera::detail {

WorkLedger::Page& WorkLedger::Page::operator+=(const Page& other) {
  all += other.all;
  for (const auto& [name, work] : other.by_module) by_module[name] += work;
  for (const auto& [name, work] : other.by_mesh_dim) by_mesh_dim[name] += work;
  return *this;
}

void WorkLedger::book(const Workload& work, const std::string* mesh_dims) {
  current_.all += work;
  current_.by_module[std::string(RankContext::current().current_module)] += work;
  if (mesh_dims) current_.by_mesh_dim[*mesh_dims] += work;
  now_ += work.seconds();
}

void WorkLedger::on_kernel(const KernelEvent& kernel) {
  if (is_passing_through()) return;
  const double peak = is_half(kernel.dtype)          ? hardware_.half_flops
                      : item_size(kernel.dtype) == 4 ? hardware_.float32_flops
                                                     : hardware_.float64_flops;
  const double at_peak = std::max(kernel.flops / peak, kernel.bytes / hardware_.memory_bandwidth);
  book({.flops = kernel.flops,
        .compute_seconds = std::max(at_peak / hardware_.efficiency, hardware_.kernel_latency)});
}

double WorkLedger::seconds_for(const CollectiveEvent& collective) const {
  const std::array ends = {rank_, collective.peer};
  const std::span<const int> ranks = collective.peer >= 0 ? ends : collective.ranks;
  if (ranks.size() == 1) return 0;
  const int own_host = rank_ / hardware_.ranks_per_host;
  const auto size = static_cast<double>(ranks.size());
  const auto near = static_cast<double>(std::count_if(ranks.begin(), ranks.end(), [&](int rank) {
    return rank / hardware_.ranks_per_host == own_host;
  }));
  // What all on a host need, or all contribute to, crosses once and is shared among their ports.
  const bool is_shared = collective.name != "all_to_all" && collective.name != "permute";
  const double far_share = (size - near) / (size - 1) / (is_shared ? near : 1);
  const auto bytes = static_cast<double>(collective.received_bytes);
  const double hops = std::ceil(std::log2(size));
  return hops * (near < size ? hardware_.between_hosts : hardware_.within_host).latency +
         std::max(bytes * far_share / hardware_.between_hosts.bandwidth,
                  bytes * (1 - far_share) / hardware_.within_host.bandwidth) /
             hardware_.efficiency;
}

void WorkLedger::on_collective(const CollectiveEvent& collective) {
  const double seconds = seconds_for(collective);
  network_free_at_ = std::max(network_free_at_, now_) + seconds;
  const Flying& flying =
      flying_[collective.number] = {network_free_at_, std::string(collective.mesh_dims)};
  book({.collectives = 1,
        .received_bytes = collective.received_bytes,
        .communication_seconds = seconds},
       &flying.mesh_dims);
}

void WorkLedger::on_wait(uint64_t number) {
  const auto flying = flying_.extract(number);
  if (!flying) return;
  book({.waiting_seconds = std::max(flying.mapped().done_at - now_, 0.0)},
       &flying.mapped().mesh_dims);
}

void WorkLedger::on_optimizer(bool stepped) {
  const Page page = std::exchange(current_, {});
  earlier_ += page;
  if (!stepped) return;
  // With no product of the model since the last, this is another optimizer of the same step.
  const auto ran_model = [](const Page& some) {
    return std::ranges::any_of(some.by_module, [](const auto& entry) {
      return entry.second.flops > 0 && !entry.first.ends_with("(optimizer)");
    });
  };
  if (steps_ == 0 || ran_model(page) || !ran_model(step_)) {
    step_ = {};
    ++steps_;
  }
  step_ += page;
}

void WorkLedger::fill_in(DryRunReport& report) const {
  Page whole = earlier_;
  whole += current_;
  const Page& step = steps_ > 0 ? step_ : whole;
  report.total = whole.all;
  report.steps = steps_;
  report.step = step.all;
  report.by_module = step.by_module;
  report.by_mesh_dim = step.by_mesh_dim;
}

}  // namespace tessera::detail
