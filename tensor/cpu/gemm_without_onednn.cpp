#include "tessera/tensor/cpu/matrix.h"

namespace tessera::detail::cpu {

bool prefers_onednn() { return false; }

bool multiply_with_onednn(const Product<float>& /*product*/, int /*threads*/) { return false; }

}  // namespace tessera::detail::cpu
