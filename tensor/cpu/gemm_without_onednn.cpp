#include "tessera/tensor/cpu/matrix.h"
#include "tessera/tensor/cpu/parallel.h"

namespace tessera::detail::cpu {

void multiply_large(const Product<float>& product, int /*threads*/) {
  parallel_for(product.m, product.n * product.k, [&](int64_t begin, int64_t end) {
    Product<float> rows = product;
    rows.m = end - begin;
    rows.a.data += begin * (rows.a.transposed ? 1 : rows.a.leading);
    rows.c += begin * rows.c_leading;
    multiply_with_eigen(rows);
  });
}

}  // namespace tessera::detail::cpu
