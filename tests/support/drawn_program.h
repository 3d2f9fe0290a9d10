#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tessera/dtensor/dtensor.h"

#include "tests/support/dice.h"

namespace tessera::testing {

class DrawnProgram;

/// A kind of step, which draws its arguments from the program. It may throw for an operand that
/// does not suit it.
struct StepKind {
  enum class Math : uint8_t {
    /// It only moves elements, and so may take half types.
    moves,
    /// Nothing is rounded while the operands are small multiples of a power of two.
    exact,
    /// The same, and its result is a sum over elements, which ranks take in another order.
    sums,
    /// A function of each element that rounds.
    rounds,
    /// It rounds, and its result depends on many elements.
    mixes,
    /// Its value or gradient would jump with a rounding error, so it takes only exact operands.
    jumps,
  };

  const char* text;
  Math math;
  DTensor (*run)(DrawnProgram& p, const DTensor& x);
};

/// A random program that runs on a mesh and on each rank alone, side by side. Each step runs twice
/// with the same draws.
///
/// A program with `extreme` values has inputs from 2^-60 to 2^120 in size, and infinities. There a
/// step must give one rank's bits unless it sums, and only results with those bits are used again.
class DrawnProgram {
 public:
  DrawnProgram(const World& world, uint64_t seed, bool extreme);

  /// False if the step does not suit the operands that were drawn.
  bool try_step(const StepKind& kind);
  /// Runs backward and two optimizer steps, unless the values are extreme. Empty if all values and
  /// gradients agree; else how not, and the program.
  std::string finish();

  /// These are for steps. A number from `low` to `high`, and a dim of `x`.
  int64_t between(int64_t low, int64_t high) { return low + step_dice_.below(high - low + 1); }
  bool coin() { return step_dice_.one_in(2); }
  int dim(const DTensor& x) { return step_dice_.below(std::max(x.ndim(), 1)); }
  Dims dims(const DTensor& x);
  Dice& dice() { return step_dice_; }
  /// A new tensor in a drawn layout, with small values or with indices below `extent`.
  DTensor input(const Shape& shape, DType dtype);
  DTensor indices(const Shape& shape, int64_t extent);
  /// An earlier value with the shape of `x`, or an input that broadcasts to it.
  DTensor partner(const DTensor& x);
  /// `x` in another drawn layout.
  DTensor moved(const DTensor& x);
  /// `x`, after just one slice of the mesh has read it, if it lies on a slice.
  DTensor read_on_one_slice(const DTensor& x);
  /// Throws if an operand so far is not finite.
  void require_finite() const;
  /// The step's operand, or a clone if that is a leaf with a gradient, to be changed in place.
  DTensor& target();

 private:
  struct Value {
    /// Alone, and on the mesh.
    DTensor on[2];
    bool exact = true;
    /// It was changed in place, and goes on as the result of that step.
    bool retired = false;
    /// Of an extreme value: how far rounding may have taken it.
    double allowance = 0;
  };

  DTensor use(size_t value);
  DTensor add_input(const Shape& shape, DType dtype, int64_t low, int64_t high, double unit);
  Placements draw_placements(const Shape& shape, DType dtype, const DeviceMesh& mesh);
  Value lay_out(const Tensor& whole, const DeviceMesh& mesh);
  void make_extreme(Value& value);
  /// Empty if the step may overflow on the way, where no answer is promised.
  std::optional<double> allowance_for(const StepKind& kind, const Value& result,
                                      const std::vector<double>& sizes, int pending) const;
  void run_backward();
  /// Changes a parameter or its gradient in place, alike on both sides.
  void change_in_place(const Value& parameter);
  void train();
  DTensor run_side(const StepKind& kind, int side, uint64_t seed);

  Dice dice_;
  DeviceMesh mesh_;
  bool extreme_;
  /// Where most inputs lie: all of the mesh, or a slice.
  DeviceMesh home_;
  std::vector<Value> values_;
  std::vector<std::string> listing_;
  double tolerance_ = 1e-9;
  std::string problems_;

  // The step that is under way.
  Dice step_dice_{0};
  int side_ = 0;
  size_t operand_ = 0;
  size_t earlier_ = 0;
  size_t next_input_ = 0;
  std::vector<size_t> used_;
  DTensor target_;
  bool changes_operand_ = false;
};

}  // namespace tessera::testing
