#include "tessera/ops/diagonals.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/windows.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/slicing.h"

namespace tessera {

using namespace detail;

DTensor diagonal(const DTensor& x, int64_t offset, int dim1, int dim2) {
  const Composition steps("diagonal");
  const Dims pair = wrap_dims("diagonal", {dim1, dim2}, x.ndim());
  Dims order;
  for (const int dim : all_dims(x.ndim())) {
    if (!pair.contains(dim)) order.push_back(dim);
  }
  order.append(pair);
  const int64_t rows = x.shape()[pair[0]];
  const int64_t columns = x.shape()[pair[1]];
  offset = std::clamp(offset, -rows, columns);
  const int64_t row = std::max<int64_t>(-offset, 0);
  const int64_t column = std::max<int64_t>(offset, 0);
  const int64_t count = std::min(rows - row, columns - column);
  // In the flattened matrices a diagonal is a slice.
  const DTensor flat = flatten(permute(x, order), -2, -1);
  return take_window(flat, flat.ndim() - 1,
                     {count > 0 ? row * columns + column : 0, count, count > 1 ? columns + 1 : 1});
}

DTensor diag_embed(const DTensor& x, int64_t offset) {
  const Composition steps("diag_embed");
  wrap_dim("diag_embed", -1, x.ndim());
  if (offset < INT32_MIN || offset > INT32_MAX) {
    fail("diag_embed: the offset {} would make a matrix too large for any memory", offset);
  }
  const DTensor by_row = pad(x, -1, std::max<int64_t>(-offset, 0), std::max<int64_t>(offset, 0));
  const DTensor row = unsqueeze(arange_like(by_row, -1), 1);
  return where(row + offset == arange(row.numel(), x.mesh()), unsqueeze(by_row, -1),
               zeros({}, x.mesh(), {}, {.dtype = x.dtype()}));
}

DTensor diag(const DTensor& x, int64_t offset) {
  if (x.ndim() != 1 && x.ndim() != 2) {
    fail("diag: the tensor has the shape {}; for batches use diagonal or diag_embed", x.shape());
  }
  return x.ndim() == 1 ? diag_embed(x, offset) : diagonal(x, offset);
}

}  // namespace tessera
