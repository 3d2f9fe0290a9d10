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

/// Refuses a state that does not fit the index at `path`. Afterwards `entries` and the index's
/// tensors hold only what is loaded, under its stored name, and an entry still has its variable
/// only if that is to get a new tensor.
Omissions fit_to_index(const std::string& path, const PartialLoadOptions& part, Entries& entries,
                       Index& index);

}  // namespace tessera::detail
