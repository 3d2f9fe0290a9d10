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

int64_t Decoder::choose(const DTensor& logits, double temperature) {
  const DTensor last = select(logits, 0, -1);
  return (temperature == 0 ? argmax(last) : multinomial(softmax(last / temperature, 0), 1))
      .item<int64_t>();
}

}  // namespace tessera::examples
