#pragma once

#include <memory>
#include <optional>

#include "tessera/nn/parameter.h"
#include "tessera/ops/quantized.h"

namespace tessera::detail {

class Gatherer;
class Site;

struct ParameterState {
  Shape shape;
  nn::Initializer initializer;
  nn::ParameterOptions options;
  DeviceMesh mesh = {};
  Placements placements = {};
  DTensor stored = {};
  std::optional<DType> compute_dtype = {};

  /// If it is fully sharded: who gathers it, in which unit, and its place there.
  std::shared_ptr<Gatherer> gatherer = {};
  int unit = 0;
  int place = 0;
  /// The mesh dims along which `shard_optimizer` has cut it, inside any other cut.
  std::vector<std::string> optimizer_dims = {};

  /// Made from `stored`, whose version they carry: the value to compute with while that is kept
  /// between uses, and the tensor gathered along `optimizer_dims` alone.
  DTensor kept = {};
  DTensor unsharded = {};
  /// What takes the place of `stored` while a pipeline passes through its stage.
  DTensor stand_in = {};
  /// Of the value to compute with, once that has been asked for.
  std::optional<Layout> used_layout = {};

  /// Of its values, under a searched plan.
  std::shared_ptr<const Site> site = {};

  /// It gets its value without `requires_grad`, as under an adapter.
  bool starts_frozen = false;
  /// It is part of an adapter, which pretrained files lack.
  bool is_adapter = false;

  /// If its value is to be quantised: whether it is transposed first, so that groups run along its
  /// layer's input. That value then takes the place of `stored`.
  std::optional<bool> quantizes_transposed = {};
  std::optional<QuantizedMatrix> quantized = {};

  DType used_dtype() const {
    return options.trainable ? compute_dtype.value_or(stored.dtype()) : stored.dtype();
  }

  /// Its layout without the cuts along the mesh dims of these names.
  Layout layout_without(const std::vector<std::string>& dims) const;

  static const std::shared_ptr<ParameterState>& of(const nn::Parameter& parameter) {
    return parameter.state_;
  }
};

/// Throws if the placed parameter is in a stage of a pipeline.
void refuse_staged(std::string_view name, const ParameterState& parameter);

/// The position in its root of a mesh that is one dim of that root.
int dim_in_root(std::string_view op, const DeviceMesh& mesh);

}  // namespace tessera::detail
