#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>

namespace tessera::detail {

/// Finds objects by a hash for as long as something else holds them. Any thread may let go of one.
template <class T>
class WeakTable {
 public:
  /// One with this hash that `fits`, or null.
  template <class Fits>
  std::shared_ptr<T> find(uint64_t hash, const Fits& fits) const {
    for (auto [at, end] = entries_.equal_range(hash); at != end; ++at) {
      if (std::shared_ptr<T> found = at->second.lock(); found && fits(*found)) return found;
    }
    return nullptr;
  }

  void add(uint64_t hash, const std::shared_ptr<T>& object) {
    // An object that is made and dropped again and again must not lengthen its own search.
    for (auto [at, end] = entries_.equal_range(hash); at != end;) {
      at = at->second.expired() ? entries_.erase(at) : std::next(at);
    }
    if (entries_.size() >= sweep_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
      sweep_at_ = 2 * entries_.size() + kLeastBetweenSweeps;
    }
    entries_.emplace(hash, object);
  }

 private:
  static constexpr size_t kLeastBetweenSweeps = 64;

  std::unordered_multimap<uint64_t, std::weak_ptr<T>> entries_;
  size_t sweep_at_ = kLeastBetweenSweeps;
};

}  // namespace tessera::detail
