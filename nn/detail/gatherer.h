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
  /// It gathers along the mesh dims of these names, on whichever mesh a parameter has by then.
  Gatherer(std::vector<std::string> dims, bool stays_whole)
      : dims_(std::move(dims)), stays_whole_(stays_whole) {}

  const std::vector<std::string>& dims() const { return dims_; }
  /// Whether a gathered weight is kept until it changes.
  bool stays_whole() const { return stays_whole_; }

  void add_unit(const std::vector<nn::Parameter>& parameters);

  /// The parameter without its cut along the mesh dim. What saves it for backward keeps no data.
  DTensor use(const ParameterState& parameter);
  /// The same values without a history.
  DTensor whole(const ParameterState& parameter);
  const std::shared_ptr<const GradientUnit>& gradients_of(const ParameterState& parameter) const {
    return units_[parameter.unit].gradients;
  }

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

  static bool serves(const std::optional<Gathered>& gathered, const ParameterState& parameter);
  void switch_to(const ParameterState& parameter);
  Gathered start(const ParameterState& first) const;
  /// The member that the gathering of a unit should be for, or null if it need not come yet.
  std::shared_ptr<ParameterState> worth_prefetching(int unit) const;
  int expected_after(int unit, bool in_backward) const;

  std::vector<std::string> dims_;
  bool stays_whole_;
  std::vector<Unit> units_;
  std::optional<Gathered> current_;
  std::optional<Gathered> coming_;
  /// The unit that forward used last, or -1 if backward has run since.
  int last_forward_ = -1;
};

/// The layout of the value to compute with, once the parameter has a value.
const Layout& used_layout_of(ParameterState& parameter);

}  // namespace tessera::detail
