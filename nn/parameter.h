#pragma once

#include <functional>
#include <memory>

#include "tessera/dtensor/dtensor.h"

namespace tessera::detail {
struct ParameterState;
}

namespace tessera::nn {

/// Makes a parameter's first value, each rank its own shard.
using Initializer = std::function<DTensor(const Shape&, const DeviceMesh&, const Placements&)>;

Initializer constant(double value);
Initializer normal(double stddev);
/// Uniform between -bound and bound.
Initializer uniform(double bound);

struct ParameterOptions {
  /// One that is not, such as a running mean, is a buffer: it is saved, but has no gradient.
  bool trainable = true;
};

/// A weight of a model. It starts as a shape without data, is then placed, and gets its value last,
/// so that no rank ever holds more than its shard. Copies name the same weight, which ties them.
class Parameter {
 public:
  /// An absent one, such as a bias that a layer does not have.
  Parameter() = default;
  Parameter(const Shape& shape, Initializer initializer, const ParameterOptions& options = {});

  bool defined() const { return state_ != nullptr; }
  const Shape& shape() const;
  bool is_trainable() const;

  /// Says how it lies along one dim of `mesh`; along the others it stays as it is, at first
  /// replicated. Errors name `name`.
  void place(std::string_view name, const DeviceMesh& mesh, int mesh_dim,
             const Placement& placement) const;
  /// Replicates it on `mesh`, unless it is placed already.
  void place_by_default(const DeviceMesh& mesh) const;
  const DeviceMesh& mesh() const;
  const Placements& placements() const;

  /// Gives the placed parameter its initializer's value.
  void initialize() const;
  /// Gives it `value`, which becomes a leaf with the parameter's placements. A later value goes
  /// into that same leaf, so an optimizer that holds it stays valid.
  void set_value(const DTensor& value) const;
  bool has_value() const;
  /// Whether `nn::quantize` has marked it. It then has a `value()`, but nothing `stored()`.
  bool is_quantized() const;
  /// The tensor that is kept, for optimizers and checkpoints.
  const DTensor& stored() const;
  /// The tensor to compute with: the stored one, gathered if it is fully sharded and converted
  /// under mixed precision. It is a new tensor and may take a collective, so all ranks ask, anew
  /// for each use. It is undefined for an absent parameter.
  DTensor value() const;

  bool operator==(const Parameter&) const = default;

 private:
  friend struct detail::ParameterState;

  detail::ParameterState& state() const;
  DTensor value_without_site() const;

  std::shared_ptr<detail::ParameterState> state_;
};

}  // namespace tessera::nn
