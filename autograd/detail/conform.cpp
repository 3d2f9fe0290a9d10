#include "tessera/autograd/detail/conform.h"

#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/layout_ops.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/grad_mode.h"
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
             total.layout() == contribution.layout() && !is_grad_enabled() &&
             current_capture() == nullptr) {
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

bool is_laid_out(const Node::Result& value, const DTensor& grad, bool keeps_pending) {
  // In a replay it may lie otherwise.
  return grad.layout() == value.layout && grad.mesh() == value.mesh &&
         (keeps_pending || value.layout.pending().empty()) && current_capture() == nullptr;
}

DTensor laid_out(const Node::Result& value, const DTensor& grad, bool keeps_pending) {
  if (is_laid_out(value, grad, keeps_pending)) return is_grad_enabled() ? grad : grad.detach();
  // Only a history, a capture or a plan has a use for the op.
  if (is_grad_enabled() || current_capture() != nullptr || state_of(grad).site) {
    return laid_out_like("backward", grad, placeholder(value), keeps_pending);
  }
  return lay_out("backward", grad, value.mesh, value.layout, keeps_pending);
}

}  // namespace tessera::detail
