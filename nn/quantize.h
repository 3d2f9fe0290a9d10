#pragma once

#include "tessera/nn/module.h"

namespace tessera::nn {

/// Makes every `Linear` and `Embedding` in `module` keep its weight as a `QuantizedMatrix`, for
/// generation. Call it before the weights are loaded: each is quantised as it arrives, so the whole
/// model is never held in floats. Plans apply as before, but `fully_shard` does not.
void quantize(const Module& module);

}  // namespace tessera::nn
