#include "tessera/inspect/detail/memory_tracker.h"

namespace tessera::detail {

void MemoryTracker::on_allocation(const void* block, int64_t bytes) {
  if (is_passing_through()) return;
  live_.insert_or_assign(block,
                         Block{bytes, ++allocations_, RankContext::current().current_module});
  bytes_ += bytes;
  if (bytes_ <= peak_bytes_) return;
  peak_bytes_ = bytes_;
  peak_time_ = allocations_;
  released_.clear();
}

void MemoryTracker::on_release(const void* block) {
  auto known = live_.extract(block);
  if (!known) return;
  bytes_ -= known.mapped().bytes;
  if (known.mapped().allocated_at <= peak_time_) released_.push_back(std::move(known.mapped()));
}

void MemoryTracker::on_use(const UseEvent& use) {
  const auto known = live_.find(use.block);
  if (known != live_.end()) known->second.uses.insert_or_assign(use.owner, use);
}

void MemoryTracker::itemise(const Block& block, DryRunReport& report) {
  int64_t left = block.bytes;
  for (const auto& [owner, use] : block.uses) {
    MemoryUse& row = report.peak_by_module[std::string(use.module)];
    int64_t& cell = use.use == UseEvent::Use::parameter  ? row.parameters
                    : use.use == UseEvent::Use::gradient ? row.gradients
                                                         : row.optimizer;
    const int64_t share = std::min(use.bytes, left);
    cell += share;
    left -= share;
  }
  if (left > 0) report.peak_by_module[std::string(block.module)].activations += left;
}

void MemoryTracker::fill_in(DryRunReport& report) const {
  for (const Block& block : released_) itemise(block, report);
  for (const auto& [address, block] : live_) {
    if (block.allocated_at <= peak_time_) itemise(block, report);
  }
  for (const auto& [module, use] : report.peak_by_module) report.peak += use;
}

}  // namespace tessera::detail
