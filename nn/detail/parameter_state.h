#pragma once

#include <memory>
#include <optional>

#include "tessera/nn/parameter.h"
#include "tessera/ops/quantized.h"

namespace tessera::detail {

class Gatherer;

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

  static const std::shared_ptr<ParameterState>& of(const nn::Parameter& parameter) {
    return parameter.state_;
  }
};

/// The position in its root of a mesh that is one dim of that root.
int dim_in_root(std::string_view op, const DeviceMesh& mesh);

}  // namespace tessera::detail
