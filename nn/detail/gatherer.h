#pragma once

#include <optional>
#include <vector>

#include "tessera/dtensor/detail/flat_bucket.h"
#include "tessera/dtensor/detail/graph.h"
#include "tessera/nn/detail/parameter_state.h"

namespace tessera::detail {

/// Gathers the units of a fully sharded model as they are used. It holds two at most: the one in
/// use and the one that is expected next. All it decides follows from the order of use, which is
/// the same on every rank.
class Gatherer : public std::enable_shared_from_this<Gatherer> {
 public:
  Gatherer(DeviceMesh mesh, int mesh_dim)
      : mesh_(std::move(mesh)), dims_(MeshDimSet::of(mesh_dim)) {}

  void add_unit(const std::vector<nn::Parameter>& parameters);

  /// The parameter without its cut along the mesh dim. What saves it for backward keeps no data.
  DTensor use(const ParameterState& parameter);

 private:
  struct Unit {
    /// They own the gatherer.
    std::vector<std::weak_ptr<ParameterState>> members;
    /// The unit that followed it in the last forward pass, and the one before it; or -1.
    int next = -1;
    int previous = -1;
    std::shared_ptr<const GradientUnit> gradients = {};
    /// Whether an op has ever saved one of its parameters for backward.
    std::shared_ptr<bool> was_saved = std::make_shared<bool>(false);
  };

  struct Gathered {
    int unit;
    FlatBucket flat;
    Work work;
    DType dtype = DType::float32;
    /// By place in the unit: where it is in the bucket, or -1, and the version that it had.
    std::vector<int> entries = {};
    std::vector<int64_t> versions = {};
    std::vector<Layout> layouts = {};
    std::vector<Tensor> shards = {};
  };

  DTensor whole(const ParameterState& parameter);
  static bool serves(const std::optional<Gathered>& gathered, const ParameterState& parameter);
  void switch_to(const ParameterState& parameter);
  std::optional<Gathered> start(int unit, std::optional<DType> dtype) const;
  int expected_after(int unit, bool in_backward) const;

  DeviceMesh mesh_;
  MeshDimSet dims_;
  std::vector<Unit> units_;
  std::optional<Gathered> current_;
  std::optional<Gathered> coming_;
  /// The unit that forward used last, or -1 if backward has run since.
  int last_forward_ = -1;
};

}  // namespace tessera::detail
