#include "tessera/tensor/cpu/matrix.h"

namespace tessera::detail::cpu {

bool prefers_onednn() { return false; }

bool multiply_with_onednn(const Product<float>& /*product*/, int /*threads*/) { return false; }

bool has_bfloat16_instructions() { return false; }
bool multiply_with_onednn(const Product<float, BFloat16, BFloat16>& /*product*/, int /*threads*/) {
  return false;
}

}  // namespace tessera::detail::cpu
