#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/dtensor/detail/recipe.h"

namespace tessera::detail {

class AnyOp;

/// Hears of the ops that a rank applies while it captures a graph.
class Capture {
 public:
  virtual ~Capture() = default;

  /// The graph's value for an operand of `op`, before that runs.
  virtual CapturedValue use(std::string_view op, const DTensor& x) = 0;
  virtual void add(const AnyOp& op, const void* attributes, std::vector<CapturedValue> operands,
                   std::span<const DTensor> results) = 0;
  /// Backward has `grad` for `leaf`, and reduces it now or later.
  virtual void add_gradient(const Node& leaf, const DTensor& grad, bool reduces) = 0;
  /// Throws if `x`, which is described as `what`, would be a constant of the graph.
  virtual void refuse_constant(std::string_view what, const DTensor& x) const = 0;
};

inline Capture* current_capture() { return RankContext::current().state<Recording>().capture; }

/// What happens in its scope is not captured: it is a part of one node, or no part of the graph.
class Uncaptured : Scoped<Capture*> {
 public:
  Uncaptured() : Scoped(RankContext::current().state<Recording>().capture, nullptr) {}
};

/// Throws during a capture. `why` gives the cause and the remedy.
void refuse_capture(std::string_view op, std::string_view why);

/// Notes that the data of `x` was read without its history. A gradient function that does so cannot
/// be differentiated.
void note_raw_read(const DTensor& x);

}  // namespace tessera::detail
