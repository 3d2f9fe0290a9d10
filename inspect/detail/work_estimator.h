#pragma once

#include <map>
#include <optional>

#include "tessera/inspect/detail/collective_time.h"
#include "tessera/inspect/detail/own_work_sink.h"
#include "tessera/inspect/dry_run.h"

namespace tessera::detail {

/// Counts a dry run's work, and times it on two clocks: kernels follow one another, collectives
/// follow one another beside them, and a wait holds the kernels up until its collective is done.
class WorkEstimator final : public OwnWorkSink {
 public:
  WorkEstimator(const Hardware& hardware, int rank)
      : hardware_(hardware), collective_time_(hardware, rank) {}

  void fill_in(DryRunReport& report) const;
  /// The seconds so far.
  double now() const { return now_; }
  /// Those of them in which it has waited.
  double waited() const { return earlier_.all.waiting_seconds + current_.all.waiting_seconds; }

  void on_kernel(const KernelEvent& kernel) override;
  void on_collective(const CollectiveEvent& collective) override;
  void on_wait(uint64_t number) override;
  void on_action(const ActionEvent& action) override;
  void on_schedule_end(std::string_view mesh_dim, double idle_share) override;
  void on_optimizer(bool stepped) override;

 private:
  struct Totals {
    Workload all;
    std::map<std::string, Workload> by_module;
    std::map<std::string, Workload> by_mesh_dim;

    Totals& operator+=(const Totals& other);
  };
  struct InFlight {
    double done_at;
    std::string mesh_dims;
  };

  void add(const Workload& work, const std::string* mesh_dims = nullptr);

  const Hardware& hardware_;
  CollectiveTime collective_time_;
  double now_ = 0;
  double network_free_at_ = 0;
  std::optional<double> schedule_started_at_;
  std::map<uint64_t, InFlight> in_flight_;
  /// All before the current interval, the current one, and the last step's.
  Totals earlier_;
  Totals current_;
  Totals step_;
  int steps_ = 0;
};

}  // namespace tessera::detail
