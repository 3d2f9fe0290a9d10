#pragma once

#include <vector>

#include "tessera/dtensor/detail/recipe.h"

namespace tessera::detail {

/// What an op saves for backward while `saver` is the rank's.
class SavedTensors {
 public:
  decltype(Recording::saver) saver() {
    return [this](const DTensor& x) {
      saved_.push_back(x);
      return nullptr;
    };
  }

  /// Whether `x` was saved. It then no longer counts among those left.
  bool take(const DTensor& x) {
    return std::erase_if(saved_,
                         [&](const DTensor& own) { return &state_of(own) == &state_of(x); }) > 0;
  }

  int64_t bytes_left() const {
    int64_t bytes = 0;
    for (const DTensor& x : saved_) bytes += state_of(x).shard.numel() * item_size(x.dtype());
    return bytes;
  }

 private:
  std::vector<DTensor> saved_;
};

}  // namespace tessera::detail
