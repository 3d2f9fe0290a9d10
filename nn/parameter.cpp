#include "tessera/nn/parameter.h"

#include "tessera/base/detail/format.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/in_place.h"
#include "tessera/ops/random.h"

namespace tessera::nn {

using detail::fail;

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

struct Parameter::State {
  Shape shape;
  Initializer initializer;
  DeviceMesh mesh = {};
  Placements placements = {};
  DTensor value = {};
};

Parameter::Parameter(const Shape& shape, Initializer initializer)
    : state_(std::make_shared<State>(State{shape, std::move(initializer)})) {
  detail::check_shape("Parameter", shape);
}

Parameter::State& Parameter::state() const {
  if (!state_) fail("Parameter: this one is absent; ask defined() first");
  return *state_;
}

const Shape& Parameter::shape() const { return state().shape; }

void Parameter::place(std::string_view name, const DeviceMesh& mesh, int mesh_dim,
                      const Placement& placement) const {
  if (has_value())
    fail("{}: it has its value already; apply the plan before initialize or load", name);
  place_by_default(mesh);
  if (state_->mesh != mesh)
    fail("{}: it is placed on {}, and cannot also be on {}", name, state_->mesh, mesh);
  Placements placements = state_->placements;
  Placement& slot = placements[detail::wrap_dim(name, mesh_dim, mesh.ndim())];
  if (!slot.is_replicate() && slot != placement) {
    fail(
        "{}: along \"{}\" it is asked to be both {} and {}; a tied weight needs styles that cut it "
        "alike",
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
  set_value(state().initializer(shape(), mesh(), placements()));
}

void Parameter::set_value(const DTensor& value) const {
  if (value.shape() != shape())
    fail("Parameter: it has the shape {}, but the value {}", shape(), value.shape());
  place_by_default(value.mesh());
  state_->value = value.detach().redistribute(mesh(), placements()).requires_grad();
}

bool Parameter::has_value() const { return state().value.defined(); }

const DTensor& Parameter::value() const {
  static const DTensor absent;
  if (!defined()) return absent;
  if (!has_value())
    fail(
        "Parameter: one of shape {} has no value yet; call initialize or load_pretrained on the "
        "model",
        shape());
  return state_->value;
}

}  // namespace tessera::nn
