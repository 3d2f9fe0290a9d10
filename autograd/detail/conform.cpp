#include "tessera/autograd/detail/conform.h"

#include "tessera/dtensor/detail/route.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/in_place.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"

namespace tessera::detail {

DTensor with_shape_of(std::string_view op, const Node::Result& value, const DTensor& grad) {
  const Shape& shape = value.layout.shape();
  DTensor total = grad;
  if (grad.shape() != shape) {
    const int added = grad.ndim() - shape.size();
    Dims dims;
    for (int dim = 0; dim < grad.ndim(); ++dim) {
      if (added < 0 ||
          (dim >= added && shape[dim - added] != 1 && shape[dim - added] != grad.shape()[dim])) {
        fail("backward: {} gave a gradient of shape {} for an operand of shape {}", op,
             grad.shape(), shape);
      }
      if (dim < added || shape[dim - added] != grad.shape()[dim]) dims.push_back(dim);
    }
    if (dims.empty()) {
      fail("backward: {} gave a gradient of shape {} for an operand of shape {}", op, grad.shape(),
           shape);
    }
    total = sum(grad, dims, {.keepdim = true});
    if (added > 0) total = squeeze(total, all_dims(added));
  }
  return total;
}

void accumulate(DTensor& total, const DTensor& contribution) {
  if (!total.defined()) {
    total = contribution;
  } else if (total.mesh() == contribution.mesh() && total.dtype() == contribution.dtype() &&
             settled(total).layout() == settled(contribution).layout()) {
    // On a handle of its own, the sum goes in place exactly if nobody else has the tensor.
    total = DTensor(settled(total)).detach();
    add_(total, contribution);
  } else {
    total = total + contribution;
  }
}

DTensor laid_out(const Node::Result& value, const Layout& layout, const DTensor& grad) {
  if (grad.mesh() != value.mesh) return moved("backward", grad, value.mesh, layout);
  return wrap(shard_in("backward", grad, layout), value.mesh, layout);
}

}  // namespace tessera::detail
