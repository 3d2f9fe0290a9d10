#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera {

/// The operands of an op, by address so that passing them costs nothing. Temporaries are refused,
/// since a `Call` goes on using them.
class Operands : public SmallVector<const DTensor*> {
 public:
  Operands(std::initializer_list<std::reference_wrapper<const DTensor>> tensors) {
    for (const DTensor& tensor : tensors) push_back(&tensor);
  }
  Operands(std::vector<DTensor>&&) = delete;
  Operands(const std::vector<DTensor>& tensors) {
    for (const DTensor& tensor : tensors) push_back(&tensor);
  }
};

/// What a gradient function is given.
struct Backward {
  /// The gradient of each result; zeros for one that nothing used.
  std::vector<DTensor> grads;
  /// Whether each operand's gradient is wanted.
  std::vector<bool> needs;
  /// For each operand that needs one, what its other consumers have given it so far, which may be
  /// undefined. A function that can add in place may move that out and return the sum.
  SmallVector<DTensor*> totals = {};

  /// The results that nothing used.
  Dims unused = {};
  /// The library's own: whether the gradient of a leaf may go straight to that leaf.
  bool adds_to_leaves = false;

  const DTensor& grad() const { return grads[0]; }
};

/// One gradient for each operand, or undefined. Any layout and floating dtype will do, as will any
/// shape that the operand broadcasts to: backward sums, converts and redistributes.
using Gradients = std::vector<DTensor>;
using GradientFunction = std::function<Gradients(const Backward&)>;

namespace detail {
struct Recipe;
}

/// A value that a gradient function keeps, as it was then and without its history. A fully sharded
/// parameter, or a value inside `recompute`, is not kept but made again; all ranks must then `get`
/// it.
class SavedTensor {
 public:
  SavedTensor() = default;
  /// `x` may be undefined.
  explicit SavedTensor(const DTensor& x);

  DTensor get() const;

 private:
  DTensor value_;
  std::shared_ptr<const detail::Recipe> recipe_;
};

/// Whether an op on these operands must be recorded. Undefined ones count for nothing.
bool should_record(const Operands& operands);

/// Gives the floating `results`, which must be new tensors, a history. `name` must outlive it.
void record(std::string_view name, const Operands& results, const Operands& operands,
            GradientFunction gradient);

/// The same for a view or cast. A parameter's are not redistributed in backward, so that its
/// gradient is reduced once, at the leaf.
void record_view(std::string_view name, const Operands& results, const DTensor& operand,
                 GradientFunction gradient);

}  // namespace tessera
