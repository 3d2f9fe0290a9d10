#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tessera/dtensor/dtensor.h"
#include "tessera/tensor/update.h"

namespace tessera::detail {
/// Whether `x` is a parameter of one of this rank's optimizers.
bool is_optimized(const DTensor& x);
}  // namespace tessera::detail

namespace tessera::nn {

/// What optimizers share. One of your own calls `add_parameters` and overrides `update_parameter`,
/// both in DTensor ops. AdamW and SGD update all of a group's shards in one fused kernel instead.
class Optimizer {
 public:
  /// All that it remembers of one parameter.
  struct Slot {
    DTensor parameter;
    int group;
    /// The state. That of AdamW and SGD is laid out like the parameter, in float32 or wider.
    std::vector<DTensor> moments;
    int64_t steps = 0;
  };

  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  /// Updates the parameters that have a gradient, at their groups' rates times `lr_factor`.
  /// AdamW and SGD communicate only to carry out reductions that are still pending.
  void step(double lr_factor = 1);
  void zero_grad() const;

  /// In the order in which the parameters were given.
  std::vector<Slot>& slots() { return slots_; }
  const std::vector<Slot>& slots() const { return slots_; }

 protected:
  /// Makes the state of one parameter from its value, as `update_parameter` is given that.
  using StateInitializer = std::function<std::vector<DTensor>(const DTensor& value)>;

  /// One parameter's part of a step.
  struct ParameterStep {
    /// Both are cut like the parameter, in float32 or wider, and have no reduction pending.
    DTensor value;
    DTensor grad;
    /// Change these in place or assign to them, keeping their number, shapes and dtypes.
    std::vector<DTensor>& state;
    /// How often the parameter has had a gradient, this time included.
    int64_t steps;
    int group;
    double lr_factor;
  };

  explicit Optimizer(std::string name);

  /// Adds a group of floating leaves for `update_parameter`; groups count from 0. The state is
  /// tensors of any shape, dtype and cuts. `initial_state` is called now, to learn those, and again
  /// for the values when a parameter first has a gradient. Until then the state takes no memory.
  void add_parameters(const std::vector<DTensor>& parameters,
                      const StateInitializer& initial_state = {});
  /// Returns the parameter's next value, in any layout. All ranks call it, without gradients.
  virtual DTensor update_parameter(const ParameterStep& step);
  /// Is called before each step, to throw if the options are out of range.
  virtual void check_options() const {}

  // The rest serves fused kernels.

  /// `parameters` are floating leaves. One that is frozen is left alone until it has a gradient.
  void add_slots(const std::vector<DTensor>& parameters, int moments);
  using Update = detail::Update;
  virtual void update(int group, const std::vector<Update>& updates, double lr_factor) const;

 private:
  friend class AdamW;
  friend class SGD;

  std::vector<Slot> checked_slots(const std::vector<DTensor>& parameters) const;
  void append_group(const std::vector<Slot>& slots, StateInitializer initial_state);
  /// Takes the step if the slot's gradient is a list of rows that the optimizer can use as it is.
  virtual bool update_sparse_rows(Slot& /*slot*/, double /*lr_factor*/) { return false; }
  void step_with_kernels(double lr_factor);
  void step_with_ops(Slot& slot, double lr_factor);
  /// Tells a dry run what the parameters and moments are.
  void note_uses() const;

  std::string name_;
  std::vector<Slot> slots_;
  /// One for each group. It is empty for a group of `add_slots`.
  std::vector<StateInitializer> initializers_;
  /// Whether `update` is known to reach the parameters.
  bool update_has_effect_ = false;
  /// The rank's list of optimizers refers to this weakly.
  std::shared_ptr<const Optimizer*> self_;
};

}  // namespace tessera::nn
