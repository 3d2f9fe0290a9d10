#pragma once

#include <unordered_map>

#include "tessera/base/detail/events.h"

namespace tessera::detail {

/// Follows the memory on `meta` that is allocated while it lives. Older blocks count for nothing.
class HeldBytesSink : public EventSink {
 public:
  void on_allocation(const void* block, int64_t bytes) final {
    blocks_[block] = bytes;
    change(bytes);
  }
  void on_release(const void* block) final {
    if (const auto known = blocks_.extract(block)) change(-known.mapped());
  }

 protected:
  int64_t held_bytes() const { return held_; }

 private:
  /// `held_bytes` includes the change already.
  virtual void on_change(int64_t added_bytes) = 0;

  void change(int64_t added_bytes) {
    held_ += added_bytes;
    on_change(added_bytes);
  }

  std::unordered_map<const void*, int64_t> blocks_;
  int64_t held_ = 0;
};

}  // namespace tessera::detail
