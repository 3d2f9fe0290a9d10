#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tessera/checkpoint/partial_load.h"
#include "tessera/nn/parameter.h"

namespace tessera::detail {

/// Pairs the names that a load wants with the stored ones.
class NameMatcher {
 public:
  struct Match {
    /// The stored name to read, if any.
    std::optional<std::string> stored;
    /// Whether the options let the wanted name go without one.
    bool may_be_missing;
  };

  /// Errors start with `where`.
  NameMatcher(std::string where, const PartialLoadOptions& options,
              const std::vector<std::string>& stored);

  /// Tries `other_spelling` if nothing is stored under `wanted`.
  Match take(const std::string& wanted, const std::string& other_spelling);
  Match take(const std::string& wanted) { return take(wanted, wanted); }

  /// Once all are taken: the stored names that are not read, and whether the options allow that.
  std::map<std::string, bool> unused();
  /// Last of all: refuses patterns that have fitted nothing, and a load of nothing.
  void check_effect(const SkippedNames& skipped) const;

  std::string stripped(const std::string& stored) const;

  bool is_ignored(const std::string& name);

 private:
  std::string where_;
  PartialLoadOptions options_;
  std::set<std::string> idle_patterns_;
  /// The stored names by their stripped ones.
  std::map<std::string, std::string> stored_;
  std::map<std::string, bool> unused_;
  bool has_taken_ = false;
};

/// Gives a placed parameter that a load skips its initializer's value, if it has no value and can.
/// Initializing the whole model afterwards would undo the load.
void initialize_skipped(const nn::Parameter& parameter, std::optional<DType> dtype);

}  // namespace tessera::detail
