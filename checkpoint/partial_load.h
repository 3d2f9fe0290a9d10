#pragma once

#include <string>
#include <vector>

namespace tessera {

/// Makes `load_checkpoint` or `load_pretrained` load only a part. A parameter that is skipped keeps
/// its value, or gets its initializer's if it has none yet.
///
/// A prefix or a pattern that fits nothing is an error, and so is a load that skips everything.
struct PartialLoadOptions {
  /// A start, such as "model.", to take off the stored names that have it.
  std::string strip_prefix = {};
  /// Patterns, as for `nn::matches`, of names to skip with all that lies under them, such as
  /// "optimizer" or "model.head". They may be stored, wanted, or both in different shapes.
  std::vector<std::string> ignored = {};
  /// Skips what is stored but has no place.
  bool allow_unused = false;
  /// Skips what has a place but is not stored.
  bool allow_missing = false;
};

/// What a load has skipped, in ascending order.
struct SkippedNames {
  /// Stored names that were not read.
  std::vector<std::string> unused;
  /// Names in the state or the model that got no stored value.
  std::vector<std::string> missing;
};

/// A line for each list that is not empty.
std::string to_string(const SkippedNames& skipped);

}  // namespace tessera
