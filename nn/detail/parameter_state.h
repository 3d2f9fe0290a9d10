#pragma once

#include <memory>
#include <optional>

#include "tessera/nn/parameter.h"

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
