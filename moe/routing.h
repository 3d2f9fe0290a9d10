#pragma once

// Tokens on their way to experts of your own. Between `dispatch` and `combine` they are local
// values, so their numbers may change at every step.

#include <memory>
#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera::moe {

/// Which rank gets which token. All ranks of the mesh make it together, with one exchange of
/// counts. It serves one forward pass and its backward.
class Routing {
 public:
  /// `chosen` is [..., k]: each token's experts, or -1 for none. Dim 0 of `experts`, such as one of
  /// their weights, runs along the experts, and its cut says which rank has which.
  Routing(const DTensor& chosen, const DTensor& experts);

  /// How many rows each of this rank's experts gets, as a local value for `grouped_matmul` and on
  /// the host. Rows are sorted by expert.
  DTensor sizes() const;
  const std::vector<int64_t>& host_sizes() const;

  /// This rank's experts of `weights`, [experts, ...], as a local value. Its gradient is summed
  /// over exactly the ranks that have other tokens for the same experts. All ranks must call it,
  /// also one without rows.
  DTensor local_experts(const DTensor& weights) const;

 private:
  struct State;

  friend DTensor dispatch(const DTensor& x, const Routing& routing);
  friend DTensor combine(const DTensor& rows, const Routing& routing, const DTensor& weights);

  static constexpr char kType[] = "Routing";
  detail::Handle<State, kType> state_;
};

/// From `x`, [..., width], to the local value [rows, width], with a row for each choice of one of
/// this rank's experts. A token travels once to each rank that needs it.
DTensor dispatch(const DTensor& x, const Routing& routing);

/// From such rows back to [..., width]: for each token the sum of its rows, times `weights`, [...,
/// k], if there are any. Without them, this and `dispatch` are each other's gradients. A rank
/// without rows may pass a constant, and still takes part in backward.
DTensor combine(const DTensor& rows, const Routing& routing, const DTensor& weights = {});

}  // namespace tessera::moe
