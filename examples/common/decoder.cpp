#include "examples/common/decoder.h"

#include "tessera/dtensor/distribute.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/ops/ops.h"

namespace tessera::examples {

DTensor Decoder::feed(const std::vector<int64_t>& tokens, bool all_rows) {
  const NoGrad inference;
  const DTensor row = distribute_tensor(Tensor::from(tokens, {1, -1}), mesh_,
                                        Placements(mesh_.ndim()), {.from_own_copy = true});
  const DTensor features = model_.features(row, &cache_);
  return squeeze(model_.logits(all_rows ? features : narrow(features, 1, -1, 1)), 0);
}

int64_t Decoder::choose(const DTensor& logits, const Sampling& sampling) {
  const DTensor last = select(logits, 0, -1);
  if (sampling.temperature == 0) return argmax(last).item<int64_t>();
  // Shifted first, so that a tiny temperature cannot overflow.
  const auto probabilities = [&](const DTensor& x) {
    return softmax(to(x - amax(x), DType::float64) / sampling.temperature, 0);
  };
  if (sampling.top_k == 0 && sampling.top_p == 1) {
    return multinomial(probabilities(last), 1).item<int64_t>();
  }
  const auto [values, tokens] =
      topk(last, sampling.top_k > 0 ? std::min(sampling.top_k, last.numel()) : last.numel());
  const DTensor p = probabilities(values);
  const DTensor kept = where(cumsum(p, 0) - p < sampling.top_p, p, 0);
  return index_select(tokens, 0, multinomial(kept, 1)).item<int64_t>();
}

}  // namespace tessera::examples
