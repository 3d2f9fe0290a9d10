#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "tessera/checkpoint/checkpoint.h"

namespace tessera::detail {

/// A tensor, or else a parameter that has no value yet.
struct TensorEntry {
  DTensor tensor = {};
  nn::Parameter parameter = {};

  const Shape& shape() const { return tensor.defined() ? tensor.shape() : parameter.shape(); }
  const DeviceMesh& mesh() const { return tensor.defined() ? tensor.mesh() : parameter.mesh(); }
  /// With nothing pending.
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

  std::string_view op;
  Purpose purpose;
  std::map<std::string, TensorEntry> tensors;
  std::map<std::string, ValueEntry> values;

 private:
  void check_name(const std::string& name) const;
};

}  // namespace tessera::detail
