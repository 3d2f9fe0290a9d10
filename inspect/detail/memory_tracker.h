#pragma once

#include <map>
#include <unordered_map>

#include "tessera/inspect/detail/own_work_sink.h"
#include "tessera/inspect/dry_run.h"

namespace tessera::detail {

/// Follows a dry run's memory. What a block is for may show only after the peak, as with a
/// gradient, so the peak is itemised at the end.
class MemoryTracker final : public OwnWorkSink {
 public:
  void fill_in(DryRunReport& report) const;

  void on_allocation(const void* block, int64_t bytes) override;
  void on_release(const void* block) override;
  void on_use(const UseEvent& use) override;

 private:
  struct Block {
    int64_t bytes;
    /// Counts allocations.
    int64_t allocated_at;
    std::string_view module;
    /// By owner.
    std::map<const void*, UseEvent> uses = {};
  };

  static void itemise(const Block& block, DryRunReport& report);

  std::unordered_map<const void*, Block> live_;
  /// Those that were alive at the peak and are no longer.
  std::vector<Block> released_;
  int64_t allocations_ = 0;
  int64_t bytes_ = 0;
  int64_t peak_bytes_ = 0;
  int64_t peak_time_ = 0;
};

}  // namespace tessera::detail
