#pragma once

#include <string>
#include <vector>

#include "tessera/checkpoint/detail/entries.h"
#include "tessera/checkpoint/detail/index.h"

namespace tessera::detail {

/// What a load leaves out.
struct Omissions {
  SkippedNames names;
  /// Whether the options leave anything out, and not just the freezing of parameters.
  bool by_option = false;
  /// The entries that get no stored value.
  std::vector<TensorEntry> tensors;
  std::vector<nn::Parameter> parameters;
  std::vector<DTensor> frozen_moments;
  std::vector<int64_t*> frozen_steps;
};

/// Two stored tensors that are loaded into one, and the error if their values turn out to differ.
struct SharedTarget {
  std::string first;
  std::string second;
  std::string refusal;
};

struct Fit {
  Omissions omitted;
  std::vector<SharedTarget> shared_targets;
};

/// Refuses a state that does not fit the index. Afterwards `entries` and the index's
/// tensors hold only what is loaded, under its stored name, and an entry still has its variable
/// only if that is to get a new tensor.
Fit fit_to_index(const PartialLoadOptions& part, Entries& entries, Index& index);

}  // namespace tessera::detail
