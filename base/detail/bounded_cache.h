#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <utility>

#include "tessera/base/detail/hash.h"
#include "tessera/base/small_vector.h"

namespace tessera::detail {

/// Numbers, and addresses of interned objects that the cached value must keep alive.
using CacheKey = SmallVector<uint64_t, 16>;

inline uint64_t key_of(const void* address) { return reinterpret_cast<uintptr_t>(address); }

/// A map of at most `2 * kGeneration` entries that keeps those in use. When the young generation is
/// full, the old one is dropped; a hit in the old one moves the entry back.
template <class Value>
class BoundedCache {
 public:
  static constexpr size_t kGeneration = 1024;

  /// The value for `key`, made by `make()` if there is none.
  template <class Make>
  std::shared_ptr<const Value> get(const CacheKey& key, const Make& make) {
    if (const auto young = young_.find(key); young != young_.end()) return young->second;
    auto old = old_.extract(key);
    std::shared_ptr<const Value> value =
        old ? std::move(old.mapped()) : std::make_shared<const Value>(make());
    if (young_.size() >= kGeneration) old_ = std::exchange(young_, {});
    young_.emplace(key, value);
    return value;
  }

  size_t size() const { return young_.size() + old_.size(); }

 private:
  struct Hash {
    size_t operator()(const CacheKey& key) const { return mix_all(0, key); }
  };
  using Map = std::unordered_map<CacheKey, std::shared_ptr<const Value>, Hash>;

  Map young_;
  Map old_;
};

}  // namespace tessera::detail
