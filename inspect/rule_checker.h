#pragma once

#include <functional>
#include <iosfwd>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera {

struct CheckRuleOptions {
  std::vector<Shape> meshes = {{2}, {3}, {2, 3}};
  /// On a mesh of one dim, each input takes each placement, beside replicas and beside its like.
  /// On every mesh, so many more cases are drawn from the seed.
  int drawn_cases = 32;
  uint64_t seed = 0;
  /// Relative to the largest finite element, or to 1. By default it follows the narrowest dtype.
  std::optional<double> tolerance = {};
  /// The floating inputs that get no gradient.
  Dims constants = {};
  /// They need a function that stays in float64 when its inputs are.
  bool finite_differences = true;
  /// The check ends after so many.
  int max_failures = 8;
  /// Checks the gradients of the gradients too, in the same ways.
  bool second_order = false;
};

struct RuleFailure {
  Shape mesh;
  /// For each input.
  std::vector<Placements> placements;
  /// The element that differs with both values, or the error that was thrown.
  std::string problem;
};

struct RuleReport {
  int64_t cases = 0;
  std::vector<RuleFailure> failures;
  /// The names of the ops that ran, forward or backward.
  std::set<std::string> ops;

  bool passed() const { return failures.empty(); }
  explicit operator bool() const { return passed(); }
};

using CheckedFunction = std::function<std::vector<DTensor>(const std::vector<DTensor>&)>;

/// Runs `function` in the simulator with `inputs` in many layouts: even, uneven, empty and zigzag
/// shards, and Partials of each kind with unequal terms of mixed sign. On every rank its results
/// and gradients must be those of one rank, and these must agree with finite differences.
///
/// Keep the inputs small. They lose their last few bits, so that terms can add up to them exactly.
/// What `function` throws on one rank is thrown here.
RuleReport check_rule(const CheckedFunction& function, const std::vector<Tensor>& inputs,
                      const CheckRuleOptions& options = {});

/// A line with the counts, and one for each failure.
std::string to_string(const RuleReport& report);
std::ostream& operator<<(std::ostream& out, const RuleReport& report);

}  // namespace tessera
