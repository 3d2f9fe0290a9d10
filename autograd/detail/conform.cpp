#include "tessera/autograd/detail/conform.h"

#include "tessera/dtensor/detail/route.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/in_place.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"

namespace tessera::detail {

DTensor with_shape_of(std::string_view op, const Node::Result& value, const DTensor& grad) {
  const Shape& shape = value.layout.shape();
  if (grad.shape() == shape) return grad;
  const int added = grad.ndim() - shape.size();
  Dims dims;
  bool broadcasts = added >= 0;
  for (int dim = 0; broadcasts && dim < grad.ndim(); ++dim) {
    if (dim >= added && shape[dim - added] == grad.shape()[dim]) continue;
    broadcasts = dim < added || shape[dim - added] == 1;
    dims.push_back(dim);
  }
  if (!broadcasts) {
    fail("backward: {} gave a gradient of shape {} for an operand of shape {}", op, grad.shape(),
         shape);
  }
  const DTensor total = sum(grad, dims, {.keepdim = true});
  return added > 0 ? squeeze(total, all_dims(added)) : total;
}

void accumulate(DTensor& total, const DTensor& contribution) {
  if (!total.defined()) {
    total = contribution;
  } else if (total.mesh() == contribution.mesh() && total.dtype() == contribution.dtype() &&
             total.layout() == contribution.layout()) {
    // On a handle of its own, the sum goes in place exactly if nobody else has the tensor.
    total = total.detach();
    add_(total, contribution);
  } else {
    total = total + contribution;
  }
}

void accumulate_unreduced(DTensor& total, const DTensor& contribution) {
  if (!total.defined() ||
      total.layout().pending().empty() == contribution.layout().pending().empty()) {
    return accumulate(total, contribution);
  }
  total = total.layout().pending().empty() ? add_term(contribution, total)
                                           : add_term(total, contribution);
}

DTensor laid_out(const Node::Result& value, const Layout& layout, const DTensor& grad) {
  if (grad.mesh() != value.mesh) return moved("backward", grad, value.mesh, layout);
  return wrap(shard_in("backward", grad, layout), value.mesh, layout);
}

}  // namespace tessera::detail
