#include "tessera/ops/tensor_index.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/compaction.h"
#include "tessera/ops/detail/lookup.h"
#include "tessera/ops/detail/subscript.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/in_place.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;

/// x[indices] = values, or += where it `adds`.
struct Assignment {
  std::string_view op;
  const Subscript& subscript;
  DTensor values;
  bool adds;

  /// Each window is taken, changed and written back, so at most the first one's part is copied.
  void to_windows(DTensor& x, std::span<const Slicing> windows) const {
    if (!windows.empty()) {
      DTensor part = take_window(x, windows[0].dim, windows[0].window);
      to_windows(part, windows.subspan(1));
      write_window(op, x, windows[0], part);
    } else if (subscript.is_arranged()) {
      to_picks(x);
    } else {
      DTensor arranged = subscript.arranged(x);
      to_picks(arranged);
      copy_(x, subscript.restored(arranged));
    }
  }

  void to_picks(DTensor& x) const {
    const DTensor& picks = subscript.picks();
    if (!picks.defined()) return void((adds ? add_ : copy_)(x, broadcast_to(x.shape())));
    if (picks.dtype() == DType::boolean) return to_masked(x, picks);
    const int dim = subscript.dim();
    Shape shape = x.shape().slice(0, dim);
    shape.append(picks.shape());
    shape.append(x.shape().slice(dim + 1, x.ndim()));
    if (!adds) return write_slices(op, x, dim, picks, broadcast_to(shape));
    add_(x, add_slices(op, x, dim, picks, broadcast_to(shape)));
  }

  void to_masked(DTensor& x, const DTensor& mask) const {
    const int dim = subscript.dim();
    const int own_dim = dim - x.ndim() + values.ndim();
    const int64_t given = own_dim < 0 ? 1 : values.shape()[own_dim];
    // One value for all picks needs no count, and so no wait for the device.
    DTensor spread;
    if (given == 1) {
      spread = broadcast_to(with_extent(x.shape(), dim, 1));
    } else {
      const Compaction chosen(op, mask, x, dim, given);
      const DTensor source = broadcast_to(with_extent(x.shape(), dim, chosen.count()));
      spread = chosen.unpack(brought_to_target(op, x, source));
    }
    copy_(x, where(along(mask, dim, x.ndim()), adds ? x + spread : spread, x));
  }

  DTensor broadcast_to(const Shape& shape) const {
    const int extra = values.ndim() - shape.size();
    for (int dim = 0; dim < values.ndim(); ++dim) {
      if (values.shape()[dim] != 1 && (dim < extra || values.shape()[dim] != shape[dim - extra])) {
        fail("{}: values of shape {} do not broadcast to the indexed part, of shape {}", op,
             values.shape(), shape);
      }
    }
    return expand(extra > 0 ? squeeze(values, all_dims(extra)) : values, shape);
  }
};

DTensor& put(std::string_view op, DTensor& x, const std::vector<indexing::Index>& indices,
             const TensorOrScalar& values, bool adds) {
  const Composition steps(op);
  check_in_place(op, x);
  const Subscript subscript(op, x.shape(), indices);
  if (!values.tensor()) require_fits(op, values.scalar(), x.dtype());
  // A new tensor, since the values may be the target itself.
  const DTensor source = values.tensor()
                             ? to(*values.tensor(), x.dtype())
                             : full({}, values.scalar(), x.mesh(), {}, {.dtype = x.dtype()});
  Assignment{op, subscript, source, adds}.to_windows(x, subscript.windows());
  return x;
}

}  // namespace

indexing::Index::Index(const char* dots) : value_(Ellipsis) {
  if (dots == nullptr || std::string_view(dots) != "...") {
    fail("index: the only text that is an index is \"...\"; write a range as Slice(start, stop)");
  }
}

DTensor detail::read_at(const DTensor& x, const std::vector<indexing::Index>& indices) {
  const Composition steps("index");
  const Subscript subscript("index", x.shape(), indices);
  const DTensor& picks = subscript.picks();
  // Like any op, it gives a new tensor.
  if (!picks.defined() && subscript.windows().empty() && subscript.is_arranged())
    return to(x, x.dtype());
  DTensor part = x;
  for (const Slicing& slicing : subscript.windows())
    part = take_window(part, slicing.dim, slicing.window);
  part = subscript.arranged(part);
  if (!picks.defined()) return part;
  return picks.dtype() == DType::boolean
             ? Compaction("index", picks, part, subscript.dim()).pack(part)
             : take_slices("index", part, subscript.dim(), picks);
}

DTensor& index_put_(DTensor& x, const std::vector<indexing::Index>& indices,
                    const TensorOrScalar& values, const IndexPutOptions& options) {
  return put("index_put_", x, indices, values, options.accumulate);
}

DTensor index_put(const DTensor& x, const std::vector<indexing::Index>& indices,
                  const TensorOrScalar& values, const IndexPutOptions& options) {
  DTensor y = to(x, x.dtype());
  return put("index_put", y, indices, values, options.accumulate);
}

}  // namespace tessera
