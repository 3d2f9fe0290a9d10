#pragma once

#include <map>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "tessera/checkpoint/checkpoint.h"

namespace tessera::detail {

/// A tensor, or else a parameter that has no value yet.
struct TensorEntry {
  DTensor tensor = {};
  nn::Parameter parameter = {};
  /// The variable that the state follows, if it does.
  DTensor* variable = nullptr;
  /// Whether the new tensor that a load gives the variable is to collect a gradient.
  bool stays_trainable = false;

  const Shape& shape() const { return tensor.defined() ? tensor.shape() : parameter.shape(); }
  const DeviceMesh& mesh() const { return tensor.defined() ? tensor.mesh() : parameter.mesh(); }
  Layout layout() const;
};

using ValueEntry = std::variant<int64_t*, std::string*>;

enum class Purpose { save, load };

/// What a `CheckpointState` refers to at this moment, by full name.
struct Entries {
  /// Refuses what cannot serve `purpose`, in the name of `op`.
  Entries(std::string_view op, const CheckpointState& state, Purpose purpose);

  void add_tensor(const std::string& name, const TensorEntry& entry);
  void add_value(const std::string& name, ValueEntry entry);
  /// For a save: one line for each entry, which must be the same on all ranks.
  std::vector<std::string> describe() const;
  /// Prints one warning for the tensors that only states still hold. Collective.
  void warn_of_abandoned(const World& world) const;
  /// Whether `name` is what an optimizer would keep for a parameter that is frozen now.
  bool is_frozen_slot(const std::string& name) const;

  std::string_view op;
  Purpose purpose;
  std::map<std::string, TensorEntry> tensors;
  std::map<std::string, ValueEntry> values;
  /// OPTIMIZER.PARAMETER for each frozen parameter, whether the optimizer has it or not.
  std::set<std::string> frozen;
  /// The tensors to warn of, each with the state's note that this has been done.
  std::map<std::string, bool*> abandoned;

 private:
  void check_name(const std::string& name) const;
};

}  // namespace tessera::detail
