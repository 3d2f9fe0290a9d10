#include "tessera/models/kv_cache.h"

#include "tessera/ops/in_place.h"
#include "tessera/ops/slicing.h"

namespace tessera::models {

std::pair<DTensor, DTensor> KvCache::extend(int layer, const DTensor& k, const DTensor& v) {
  if (layer >= std::ssize(layers_)) layers_.resize(layer + 1);
  return {extend(layers_[layer].first, k), extend(layers_[layer].second, v)};
}

DTensor KvCache::extend(DTensor& stored, const DTensor& x) const {
  constexpr int kTokens = 2;
  const int64_t needed = length + x.size(kTokens);
  if (!stored.defined()) stored = x.detach();
  // Doubling keeps the copying linear, and spares room for tokens that never come.
  if (needed > stored.size(kTokens) || length == 0) {
    stored = pad(stored, kTokens, 0, std::max<int64_t>(2 * needed, 256) - stored.size(kTokens));
  }
  return narrow(write_slice_(stored, x, kTokens, length), kTokens, 0, needed);
}

}  // namespace tessera::models
