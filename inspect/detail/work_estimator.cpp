#include "tessera/inspect/detail/work_estimator.h"

#include <algorithm>
#include <utility>

namespace tessera::detail {

WorkEstimator::Totals& WorkEstimator::Totals::operator+=(const Totals& other) {
  all += other.all;
  for (const auto& [name, work] : other.by_module) by_module[name] += work;
  for (const auto& [name, work] : other.by_mesh_dim) by_mesh_dim[name] += work;
  return *this;
}

void WorkEstimator::add(const Workload& work, const std::string* mesh_dims) {
  current_.all += work;
  current_.by_module[std::string(RankContext::current().current_module)] += work;
  if (mesh_dims) current_.by_mesh_dim[*mesh_dims] += work;
  now_ += work.seconds();
}

void WorkEstimator::on_kernel(const KernelEvent& kernel) {
  if (is_passing_through()) return;
  const double peak = is_half(kernel.dtype)          ? hardware_.half_flops
                      : item_size(kernel.dtype) == 4 ? hardware_.float32_flops
                                                     : hardware_.float64_flops;
  const double rate = hardware_.product_rate * (kernel.is_attention ? hardware_.attention_rate : 1);
  const double at_peak =
      std::max(kernel.flops / (peak * rate), kernel.bytes / hardware_.memory_bandwidth);
  add({.flops = kernel.flops,
       .compute_seconds = std::max(at_peak / hardware_.efficiency, hardware_.kernel_latency)});
}

void WorkEstimator::on_collective(const CollectiveEvent& collective) {
  const double seconds = collective_time_.seconds_for(collective);
  network_free_at_ = std::max(network_free_at_, now_) + seconds;
  const InFlight& in_flight =
      in_flight_[collective.number] = {network_free_at_, std::string(collective.mesh_dims)};
  add({.collectives = 1,
       .received_bytes = collective.received_bytes,
       .communication_seconds = seconds},
      &in_flight.mesh_dims);
}

void WorkEstimator::on_wait(uint64_t number) {
  const auto in_flight = in_flight_.extract(number);
  if (!in_flight) return;
  add({.waiting_seconds = std::max(in_flight.mapped().done_at - now_, 0.0)},
      &in_flight.mapped().mesh_dims);
}

void WorkEstimator::on_action(const ActionEvent& /*action*/) {
  schedule_started_at_ = schedule_started_at_.value_or(now_);
}

void WorkEstimator::on_schedule_end(std::string_view mesh_dim, double idle_share) {
  const double busy = now_ - std::exchange(schedule_started_at_, std::nullopt).value_or(now_);
  const std::string name(mesh_dim);
  if (idle_share > 0) add({.waiting_seconds = busy * idle_share / (1 - idle_share)}, &name);
}

void WorkEstimator::on_optimizer(bool stepped) {
  const Totals interval = std::exchange(current_, {});
  earlier_ += interval;
  if (!stepped) return;
  // With no product of the model since the last, this is another optimizer of the same step.
  const auto ran_model = [](const Totals& some) {
    return std::ranges::any_of(some.by_module, [](const auto& entry) {
      return entry.second.flops > 0 && !entry.first.ends_with("(optimizer)");
    });
  };
  if (steps_ == 0 || ran_model(interval) || !ran_model(step_)) {
    step_ = {};
    ++steps_;
  }
  step_ += interval;
}

void WorkEstimator::fill_in(DryRunReport& report) const {
  Totals whole = earlier_;
  whole += current_;
  const Totals& step = steps_ > 0 ? step_ : whole;
  report.total = whole.all;
  report.steps = steps_;
  report.step = step.all;
  report.by_module = step.by_module;
  report.by_mesh_dim = step.by_mesh_dim;
}

}  // namespace tessera::detail
