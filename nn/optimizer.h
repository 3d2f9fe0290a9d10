#pragma once

#include <string>
#include <vector>

#include "tessera/dtensor/dtensor.h"
#include "tessera/tensor/update.h"

namespace tessera::nn {

/// What optimizers share. Each rank updates its own shards, all of a group in one fused kernel.
class Optimizer {
 public:
  /// All that it remembers of one parameter.
  struct Slot {
    DTensor parameter;
    int group;
    /// Laid out like the parameter, in float32 or wider.
    std::vector<DTensor> moments;
    int64_t steps = 0;
  };

  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  /// Updates the parameters that have a gradient, at their groups' rates times `lr_factor`.
  /// It communicates only to carry out reductions that are still pending.
  void step(double lr_factor = 1);
  void zero_grad() const;

  /// In the order in which the parameters were given.
  std::vector<Slot>& slots() { return slots_; }
  const std::vector<Slot>& slots() const { return slots_; }

 protected:
  explicit Optimizer(std::string name) : name_(std::move(name)) {}

  /// `parameters` are floating leaves. One that is frozen is left alone until it has a gradient.
  void add_slots(const std::vector<DTensor>& parameters, int moments);

  using Update = detail::Update;
  virtual void check_options() const = 0;
  virtual void update(int group, const std::vector<Update>& updates, double lr_factor) const = 0;

 private:
  /// Tells a dry run what the parameters and moments are.
  void note_uses() const;
  std::string name_;
  std::vector<Slot> slots_;
  int groups_ = 0;
};

}  // namespace tessera::nn
