#include "tessera/nn/parameter.h"

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/detail/uses.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/nn/detail/gatherer.h"
#include "tessera/nn/detail/kept_weights.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/in_place.h"
#include "tessera/ops/random.h"
#include "tessera/ops/unary.h"

namespace tessera::nn {

using detail::fail;

namespace {

bool is_passed_through(const detail::ParameterState& parameter) {
  const detail::StageTag* stage = detail::stage_of(parameter.mesh);
  return stage != nullptr && detail::Staging::current().passes_through(*stage);
}

/// It has the history of the stored tensor, so that ops are recorded as they would be.
DTensor stand_in(const detail::ParameterState& parameter, const Layout& layout, DType dtype) {
  DTensor x = detail::without_data(detail::stand_in_for(parameter.mesh), layout, dtype);
  detail::state_of(x).history = detail::state_of(parameter.stored).history;
  return x;
}

}  // namespace

Initializer constant(double value) {
  return [value](const Shape& shape, const DeviceMesh& mesh, const Placements& placements) {
    return full(shape, value, mesh, placements);
  };
}

Initializer normal(double stddev) {
  return [stddev](const Shape& shape, const DeviceMesh& mesh, const Placements& placements) {
    DTensor x = randn(shape, mesh, placements);
    return x *= stddev;
  };
}

Initializer uniform(double bound) {
  return [bound](const Shape& shape, const DeviceMesh& mesh, const Placements& placements) {
    DTensor x = rand(shape, mesh, placements);
    return (x *= 2 * bound) -= bound;
  };
}

Parameter::Parameter(const Shape& shape, Initializer initializer, const ParameterOptions& options)
    : state_(std::make_shared<detail::ParameterState>(
          detail::ParameterState{shape, std::move(initializer), options})) {
  detail::check_shape("Parameter", shape);
}

detail::ParameterState& Parameter::state() const {
  if (!state_) fail("Parameter: this one is absent; ask defined() first");
  return *state_;
}

const Shape& Parameter::shape() const { return state().shape; }

void Parameter::place(std::string_view name, const DeviceMesh& mesh, int mesh_dim,
                      const Placement& placement) const {
  if (has_value()) {
    fail("{}: it has its value already; apply the plan before initialize or load", name);
  }
  if (state().gatherer) {
    fail("{}: it is fully sharded already; call parallelize before fully_shard", name);
  }
  place_by_default(mesh);
  detail::refuse_staged(name, *state_);
  if (state_->mesh != mesh) {
    fail("{}: it is placed on {}, and cannot also be on {}", name, state_->mesh, mesh);
  }
  Placements placements = state_->placements;
  mesh_dim = detail::wrap_dim(name, mesh_dim, mesh.ndim());
  Placement& slot = placements[mesh_dim];
  if (!slot.is_replicate() && slot != placement) {
    fail(
        "{}: along \"{}\" it is asked to be both {} and {}; give a layer one style for each mesh "
        "dim, counting fully_shard, and tied layers styles that cut their weight alike",
        name, mesh.names()[mesh_dim], slot, placement);
  }
  slot = placement;
  // Refuses a split that does not fit, while the name is at hand.
  (void)Layout(shape(), mesh.shape(), placements, name);
  state_->placements = std::move(placements);
}

void Parameter::place_by_default(const DeviceMesh& mesh) const {
  if (!state().placements.empty()) return;
  state_->placements.resize(mesh.ndim());
  state_->mesh = mesh;
}

const DeviceMesh& Parameter::mesh() const { return state().mesh; }

const Placements& Parameter::placements() const { return state().placements; }

void Parameter::initialize() const {
  if (placements().empty()) {
    fail("Parameter: one of shape {} is on no mesh yet; place it before initialize", shape());
  }
  if (!state_->initializer) {
    fail("Parameter: one of shape {} has no initializer; give it one, or use set_value", shape());
  }
  set_value(state().initializer(shape(), mesh(), placements()));
}

void Parameter::set_value(const DTensor& value) const {
  if (value.shape() != shape()) {
    fail("Parameter: it has the shape {}, but the value {}", shape(), value.shape());
  }
  place_by_default(value.mesh());
  const DTensor placed = value.detach().redistribute(mesh(), placements());
  if (is_quantized()) {
    if (state_->gatherer)
      fail("Parameter: a quantised weight cannot be fully sharded; cut it with a plan");
    state_->quantized = tessera::quantize(*state_->quantizes_transposed ? placed.t() : placed);
    return;
  }
  if (!has_value()) {
    state_->stored = placed.requires_grad(is_trainable() && !state_->starts_frozen);
    return;
  }
  // An optimizer may hold the tensor, and would go on training a replaced one in vain.
  if (placed.dtype() != state_->stored.dtype()) {
    fail("Parameter: it holds {} already, but the value is {}; convert it, or make a new model",
         state_->stored.dtype(), placed.dtype());
  }
  const NoGrad unrecorded;
  DTensor target = stored();
  copy_(target, placed).zero_grad();
}

bool Parameter::has_value() const { return state().stored.defined() || state_->quantized; }

bool Parameter::is_quantized() const { return state().quantizes_transposed.has_value(); }

const DTensor& Parameter::stored() const {
  if (state().quantized) {
    fail(
        "Parameter: one of shape {} is quantised, and cannot be trained, saved or exported; use a "
        "model without nn::quantize",
        shape());
  }
  if (!has_value()) {
    fail(
        "Parameter: one of shape {} has no value yet; call initialize or load_pretrained on the "
        "model, which reach only the parameters and parts that constructors have passed to add()",
        shape());
  }
  if (!is_passed_through(*state_)) return state_->stored;
  return state_->stand_in = stand_in(*state_, state_->stored.layout(), state_->stored.dtype());
}

DTensor Parameter::value() const {
  if (!defined()) return {};
  DTensor x = value_without_site();
  detail::state_of(x).site = state_->site;
  return x;
}

DTensor Parameter::value_without_site() const {
  if (state_->quantized) {
    const DTensor wide = dequantize(*state_->quantized);
    return *state_->quantizes_transposed ? wide.t() : wide;
  }
  const DTensor& kept = stored();
  if (is_passed_through(*state_)) {
    return stand_in(*state_, detail::used_layout_of(*state_), state_->used_dtype());
  }
  if (const detail::Capture* capture = detail::current_capture())
    capture->refuse_constant("a parameter", kept);
  detail::Node* leaf = detail::state_of(kept).history.node.get();
  if (leaf && leaf->module.empty()) leaf->module = RankContext::current().current_module;
  detail::note_use(detail::UseEvent::Use::parameter, kept, leaf);
  if (detail::KeptWeights::keeps(*state_)) return detail::KeptWeights::use(state_);
  if (state_->gatherer) return state_->gatherer->use(*state_);
  // Never the leaf itself, so that a program behaves alike with and without full sharding.
  return to(kept, state_->used_dtype());
}

bool Parameter::is_trainable() const { return state().options.trainable; }

}  // namespace tessera::nn

namespace tessera::detail {

Layout ParameterState::layout_without(const std::vector<std::string>& dims) const {
  Placements coarse = placements;
  for (const std::string& name : dims) coarse[mesh.dim(name)] = Replicate();
  return {shape, mesh.shape(), coarse};
}

void refuse_staged(std::string_view name, const ParameterState& parameter) {
  if (stage_of(parameter.mesh) != nullptr) {
    fail("{}: it is in a stage already; call place_stages once, after the other plans", name);
  }
}

}  // namespace tessera::detail
