#include "tessera/dtensor/dtensor.h"

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/row_gradient.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/detail/uses.h"
#include "tessera/dtensor/replicas.h"
#include "tessera/tensor/meta/meta_kernels.h"

namespace tessera {

using detail::fail;
using detail::state_of;

namespace {

void refuse_stored_gradient(std::string_view op) {
  // A plan, unlike a graph, does not have to do this again.
  if (detail::current_capture() == nullptr) return;
  detail::refuse_capture(op,
                         "it uses the gradient that a leaf has stored, as optimizers and clipping "
                         "do; do that outside, or compute with grad(output, inputs)");
}

}  // namespace

DType DTensor::dtype() const { return state_of(*this).shard.dtype(); }

const DeviceMesh& DTensor::mesh() const { return state_of(*this).mesh; }

const Layout& DTensor::layout() const { return state_of(*this).layout; }

Placements DTensor::placements() const {
  return state_of(*this).given ? *state_->given : layout().placements();
}

Tensor DTensor::local() const {
  detail::refuse_capture("local", "it takes raw data; return the tensor, and take it afterwards");
  detail::note_raw_read(*this);
  if (mesh().is_member()) return state_->shard;
  return Tensor::empty(Shape::filled(std::max(ndim(), 1), 0), dtype(), mesh().device());
}

Selection DTensor::local_indices() const {
  return mesh().is_member() ? layout().indices(mesh().coordinate())
                            : Selection(std::max(ndim(), 1));
}

Tensor DTensor::values(std::string_view op) const {
  detail::refuse_capture(op, "it reads a value; return the tensor, and read it afterwards");
  detail::note_raw_read(*this);
  if (!mesh().is_member()) {
    detail::Staging::current().check_has_values(op, *this);
    if (detail::Staging::current().running) {
      fail(
          "{}: inside run_pipeline, ranks pass through {} without values; return the tensor as the "
          "loss, or call the model outside",
          op, mesh());
    }
    fail(
        "{}: rank {} is not in {} and has no values; ask is_member() first, or redistribute to a "
        "mesh that it is in",
        op, mesh().world().rank(), mesh());
  }
  detail::watch_replicas(op, *this);
  Tensor whole = detail::shard_in(op, *this, Layout::replicated(shape(), mesh().shape()));
  if (mesh().device() == Device::meta) detail::refuse_meta_values(op, shape());
  return whole;
}

Tensor DTensor::single_value() const {
  if (numel() != 1) {
    fail("item: the shape {} has {} elements, not one; use to_vector", shape(), numel());
  }
  return values("item");
}

DTensor DTensor::requires_grad(bool wanted) const {
  if (!is_leaf()) {
    if (!wanted) {
      fail("requires_grad: the tensor is computed from others that need gradients; use detach()");
    }
  } else if (!wanted) {
    state_->history = {};
  } else if (!needs_grad()) {
    if (!detail::is_inexact(dtype())) {
      fail("requires_grad: only floating tensors have gradients, not {}", dtype());
    }
    state_->history = {detail::Node::leaf(*this), 0};
    // Recomputation makes leaves of activations.
    if (!RankContext::current().state<detail::Recording>().in_backward) {
      detail::note_use(detail::UseEvent::Use::parameter, *this, state_->history.node.get());
    }
  }
  return *this;
}

bool DTensor::needs_grad() const { return state_of(*this).history.node != nullptr; }

bool DTensor::is_leaf() const {
  return !needs_grad() || state_->history.node->kind == detail::Node::Kind::leaf;
}

DTensor DTensor::grad() const {
  refuse_stored_gradient("DTensor::grad");
  if (!is_leaf()) {
    fail("grad: only leaves keep their gradient; ask for this one with grad(output, inputs)");
  }
  return needs_grad() ? detail::dense_gradient(*state_->history.node) : DTensor();
}

void DTensor::set_grad(const DTensor& gradient) const {
  refuse_stored_gradient("set_grad");
  if (!needs_grad() || !is_leaf()) {
    fail(
        "set_grad: only a leaf keeps a gradient; call requires_grad() on a tensor without history");
  }
  if (!gradient.defined()) return zero_grad();
  if (gradient.shape() != shape() || gradient.dtype() != dtype()) {
    fail("set_grad: the leaf is {}{}, but the gradient {}{}; reshape or convert it", dtype(),
         shape(), gradient.dtype(), gradient.shape());
  }
  detail::Node& leaf = *state_->history.node;
  leaf.grad = gradient.detach().redistribute(mesh(), leaf.results[0].layout);
  state_of(leaf.grad).given = leaf.given;
  leaf.rows.reset();
  leaf.put_off = false;
}

void DTensor::zero_grad() const {
  refuse_stored_gradient("zero_grad");
  if (!needs_grad()) return;
  state_->history.node->grad = {};
  state_->history.node->rows.reset();
}

DTensor DTensor::detach() const {
  DTensor copy = detail::wrap(state_of(*this).shard, mesh(), layout());
  copy.state_->given = state_->given;
  copy.state_->reduced = state_->reduced;
  copy.state_->provenance = state_->provenance;
  copy.state_->captured = state_->captured;
  copy.state_->site = state_->site;
  copy.state_->version = state_->version;
  return copy;
}

}  // namespace tessera
