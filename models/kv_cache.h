#pragma once

#include <utility>
#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera::models {

/// The keys and values of the tokens so far. It takes its layout from the first that it is given.
class KvCache {
 public:
  /// Stores a layer's new keys and values, [batch, heads, tokens, depth], and returns all of them.
  /// The results must be gone before that layer's next call, or the cache is copied.
  std::pair<DTensor, DTensor> extend(int layer, const DTensor& k, const DTensor& v);

  /// The position of the next token. A model advances it after its last layer.
  int64_t length = 0;

 private:
  DTensor extend(DTensor& stored, const DTensor& x) const;

  std::vector<std::pair<DTensor, DTensor>> layers_;
};

}  // namespace tessera::models
