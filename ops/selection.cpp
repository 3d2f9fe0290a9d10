#include "tessera/ops/selection.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/compaction.h"
#include "tessera/ops/detail/sample_sort.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/slicing.h"
#include "tessera/ops/sorting.h"

namespace tessera {

using namespace detail;

DTensor masked_select(const DTensor& x, const DTensor& mask) {
  const Composition steps("masked_select");
  require_mask("masked_select", mask);
  const Shape shape = broadcast_shapes("masked_select", x.shape(), mask.shape());
  const DTensor flat = flatten(expand(x, shape));
  return Compaction("masked_select", flatten(expand(mask, shape)), flat, 0).pack(flat);
}

DTensor masked_scatter(const DTensor& x, const DTensor& mask, const DTensor& source) {
  const Composition steps("masked_scatter");
  require_mask("masked_scatter", mask);
  if (source.dtype() != x.dtype()) {
    fail("masked_scatter: the source is {}, but the tensor {}; convert with to()", source.dtype(),
         x.dtype());
  }
  const Shape shape = broadcast_shapes("masked_scatter", x.shape(), mask.shape());
  const DTensor flat = flatten(
      expand(lifted(x, require_common_mesh("masked_scatter", x.mesh(), source.mesh())), shape));
  const Compaction chosen("masked_scatter", flatten(expand(mask, shape)), flat, 0);
  if (chosen.count() > source.numel()) {
    fail("masked_scatter: the mask has {} true elements, but the source only {} elements",
         chosen.count(), source.numel());
  }
  return where(mask, reshape(chosen.unpack(narrow(flatten(source), 0, 0, chosen.count())), shape),
               x);
}

DTensor nonzero(const DTensor& x) {
  const Composition steps("nonzero");
  const DTensor mask = flatten(as_type(x, DType::boolean));
  DTensor rest = Compaction("nonzero", mask, mask, 0).indices();
  if (x.ndim() == 0) return narrow(unsqueeze(rest, 1), 1, 0, 0);
  Tensors coordinates(x.ndim());
  for (int dim = x.ndim() - 1; dim > 0; --dim) {
    const int64_t extent = std::max<int64_t>(x.shape()[dim], 1);
    coordinates[dim] = rest % extent;
    rest = floor_divide(rest, extent);
  }
  coordinates[0] = rest;
  return stack(coordinates, 1);
}

DTensor unique(const DTensor& x) { return unique(x, {}).values; }

UniqueResults unique(const DTensor& x, const UniqueOptions& options) {
  const Composition steps("unique");
  const auto [sorted, order] = sort(flatten(x), 0);
  const DTensor before = laid_out_like("unique", roll(sorted.detach(), 1, 0), sorted);
  const DTensor is_first = logical_or(sorted != before, arange_like(sorted, 0) == 0);
  const Compaction firsts("unique", is_first, sorted, 0);
  UniqueResults results{firsts.pack(sorted)};
  if (options.return_inverse) {
    results.inverse = reshape(unsort(cumsum(is_first, 0) - 1, order, 0), x.shape());
  }
  if (options.return_counts) {
    const DTensor starts = firsts.indices();
    const DTensor ends = slice(pad(starts, 0, 0, 1, x.numel()), 0, 1, {});
    results.counts = laid_out_like("unique", ends, starts) - starts;
  }
  return results;
}

}  // namespace tessera
