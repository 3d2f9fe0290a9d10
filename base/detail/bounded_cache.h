#pragma once

#include <cstddef>
#include <unordered_map>
#include <utility>

namespace tessera::detail {

/// A map of at most `2 * Generation` entries that keeps those in use. When the young generation is
/// full, the old one is dropped; a hit in the old one moves the entry back.
/// `Hash` and `Equal` are transparent, so that a look-up need not build a key.
template <class Key, class Value, class Hash, class Equal, size_t Generation>
class BoundedCache {
 public:
  /// The pointer lasts until the next call.
  template <class Probe>
  const Value* find(const Probe& probe) {
    if (const auto young = young_.find(probe); young != young_.end()) return &young->second;
    const auto old = old_.find(probe);
    if (old == old_.end()) return nullptr;
    auto node = old_.extract(old);
    return &insert(std::move(node.key()), std::move(node.mapped()));
  }

  const Value& insert(Key key, Value value) {
    if (young_.size() >= Generation) old_ = std::exchange(young_, {});
    return young_.emplace(std::move(key), std::move(value)).first->second;
  }

  size_t size() const { return young_.size() + old_.size(); }

 private:
  std::unordered_map<Key, Value, Hash, Equal> young_;
  std::unordered_map<Key, Value, Hash, Equal> old_;
};

}  // namespace tessera::detail
