#pragma once

#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera::detail::cpu {

/// A problem's `ScoreChanges` for one query of one head, on some of the block's keys. Each array
/// has an element for each of those. `T` is float or double.
template <class T>
class RowChanges {
 public:
  RowChanges(const AttentionProblem& problem, int64_t batch, int64_t head, int64_t query, Run keys)
      : problem_(problem),
        changes_(problem.changes),
        batch_(batch),
        head_(head),
        query_(query),
        keys_(keys) {}

  /// With a cap, it leaves the hyperbolic tangents in `tangents`.
  void apply(T* scores, T* tangents) const;
  /// Takes the gradients of the changed scores back to those of the given ones, and to the bias.
  void backward(T* grads, const T* tangents) const;

 private:
  /// Calls `body(first, count, position)` for each stretch of consecutive positions.
  template <class Body>
  void for_each_stretch(const Body& body) const;
  /// Calls `body(first, count, elements, step)` for each stretch of the row's elements of `matrix`.
  template <class Stored, class Body>
  void for_each_stretch_of(const Tensor& matrix, const Body& body) const;

  void cap(T* scores, T* tangents) const;
  template <class Stored>
  void add_bias(T* scores) const;
  void subtract_distances(T* scores) const;
  void hide(T* scores) const;

  const AttentionProblem& problem_;
  const ScoreChanges& changes_;
  int64_t batch_;
  int64_t head_;
  int64_t query_;
  Run keys_;
};

}  // namespace tessera::detail::cpu
