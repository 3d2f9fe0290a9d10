#include "tests/support/drawn_program.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "tessera/autograd/backward.h"
#include "tessera/base/error.h"
#include "tessera/inspect/detail/difference.h"
#include "tessera/inspect/detail/terms.h"
#include "tessera/ops/random.h"
#include "tessera/ops/unary.h"

#include "tests/support/drawn_layout.h"

namespace tessera::testing {
namespace {

using enum DType;
using Math = StepKind::Math;

/// Beyond these, rounding errors would outgrow the tolerance and programs would be slow.
constexpr double kLargestValue = 128;
constexpr int64_t kMostElements = 400;

Placements draw_placements(Dice& dice, const Shape& shape, DType dtype, const DeviceMesh& mesh) {
  std::vector<ReduceOp> pending;
  if (dice.one_in(3) && item_size(dtype) != 2) {
    pending = {ReduceOp::sum, ReduceOp::sum, ReduceOp::max, ReduceOp::min, ReduceOp::prod};
    // A third of a term is rounded.
    if (is_floating(dtype) && std::has_single_bit(static_cast<unsigned>(mesh.size()))) {
      pending.push_back(ReduceOp::avg);
    }
  }
  return DrawnLayout(dice, shape, mesh.shape(), pending).placements();
}

Tensor draw_values(Dice& dice, const Shape& shape, int64_t low, int64_t high, double unit) {
  std::vector<double> values(numel(shape));
  for (double& value : values) value = unit * static_cast<double>(low + dice.below(high - low + 1));
  return Tensor::from(values, shape);
}

Tensor whole(const DTensor& x) { return x.detach().full_tensor().local(); }

}  // namespace

DrawnProgram::DrawnProgram(const World& world, uint64_t seed)
    : dice_(seed), mesh_(world, draw_mesh_shape(dice_, world.size())) {
  const Shape shape = draw_shape(dice_, 3);
  input(shape, dice_.pick<DType>({float64, float64, float64, float64, float32, float32, int64,
                                  int32, uint8, boolean}));
}

DTensor DrawnProgram::use(size_t value) {
  used_.push_back(value);
  return values_[value].on[side_];
}

DrawnProgram::Value DrawnProgram::lay_out(const Tensor& whole, const DeviceMesh& mesh) {
  const Placements placements = draw_placements(dice_, whole.shape(), whole.dtype(), mesh);
  return {{detail::with_unequal_terms(whole, mesh_.local(), {Replicate()}, 0),
           detail::with_unequal_terms(whole, mesh, placements, dice_.below(1000))}};
}

DTensor DrawnProgram::add_input(const Shape& shape, DType dtype, int64_t low, int64_t high,
                                double unit) {
  if (side_ == 0) {
    const DeviceMesh mesh = dice_.one_in(10) ? mesh_[dice_.pick(mesh_.names())] : mesh_;
    values_.push_back(lay_out(draw_values(dice_, shape, low, high, unit).to(dtype), mesh));
    const bool varies = is_floating(dtype) && item_size(dtype) > 2 && !dice_.one_in(4);
    for (const DTensor& x : values_.back().on) x.requires_grad(varies);
    listing_.emplace_back("input");
    if (dtype == float32) tolerance_ = 2e-3;
  }
  return use(next_input_++);
}

DTensor DrawnProgram::input(const Shape& shape, DType dtype) {
  if (is_floating(dtype)) return add_input(shape, dtype, -4, 4, 0.5);
  return add_input(shape, dtype, dtype <= uint8 ? 0 : -3, dtype == boolean ? 1 : 3, 1);
}

DTensor DrawnProgram::indices(const Shape& shape, int64_t extent) {
  if (extent == 0) throw Error("there is nothing to index");
  return add_input(shape, coin() ? int64 : int32, 0, extent - 1, 1);
}

DTensor DrawnProgram::partner(const DTensor& x) {
  const size_t earlier = step_dice_.below(static_cast<int64_t>(earlier_));
  if (!values_[earlier].retired && values_[earlier].on[0].shape() == x.shape() && coin()) {
    return use(earlier);
  }
  Shape shape = x.shape().slice(coin() ? 0 : static_cast<int>(between(0, x.ndim())), x.ndim());
  for (int64_t& extent : shape) extent = step_dice_.one_in(6) ? 1 : extent;
  return input(shape, step_dice_.one_in(6) ? step_dice_.pick<DType>({float32, int32}) : x.dtype());
}

Dims DrawnProgram::dims(const DTensor& x) {
  Dims some;
  for (int dim = 0; dim < x.ndim(); ++dim) {
    if (coin()) some.push_back(coin() ? dim : dim - x.ndim());
  }
  return some;
}

DTensor DrawnProgram::moved(const DTensor& x) {
  if (side_ == 0) return clone(x);
  return x.redistribute(mesh_, draw_placements(dice_, x.shape(), x.dtype(), mesh_));
}

DTensor& DrawnProgram::target() {
  const DTensor& x = values_[operand_].on[side_];
  changes_operand_ = !x.is_leaf() || !x.needs_grad();
  return target_ = changes_operand_ ? x : clone(x);
}

DTensor DrawnProgram::run_side(const StepKind& kind, int side, uint64_t seed) {
  side_ = side;
  step_dice_ = Dice(seed);
  next_input_ = earlier_;
  used_.clear();
  changes_operand_ = false;
  manual_seed(seed);
  return kind.run(*this, use(operand_));
}

bool DrawnProgram::try_step(const StepKind& kind) {
  earlier_ = values_.size();
  operand_ = dice_.one_in(4) ? dice_.below(std::ssize(values_)) : earlier_ - 1;
  if (values_[operand_].retired) return false;
  const uint64_t seed = dice_.below(1 << 30);
  const auto give_up = [&] {
    values_[operand_].retired = changes_operand_;
    values_.resize(earlier_);
    listing_.resize(earlier_);
    return false;
  };

  Value result;
  try {
    result.on[0] = run_side(kind, 0, seed);
  } catch (const Error&) {
    return give_up();
  }
  std::string line = std::string(kind.text) + " of";
  for (const size_t used : used_) {
    result.exact = result.exact && values_[used].exact;
    if (item_size(values_[used].on[0].dtype()) == 2 && kind.math != Math::moves) return give_up();
    line += " %" + std::to_string(used);
  }
  if ((kind.math == Math::jumps && !result.exact) || result.on[0].numel() > kMostElements) {
    return give_up();
  }
  result.exact = result.exact && kind.math != Math::rounds;
  for (const double value : result.on[0].local().to_vector<double>()) {
    if (!(std::abs(value) <= kLargestValue)) return give_up();
    result.exact = result.exact && value * 16 == std::floor(value * 16);
  }

  try {
    result.on[1] = run_side(kind, 1, seed);
  } catch (const Error& error) {
    throw Error(line + ": " + error.what());
  }
  if (result.on[0].dtype() == float32) tolerance_ = 2e-3;
  values_[operand_].retired = changes_operand_;
  values_.push_back(result);
  listing_.push_back(line);
  return true;
}

std::string DrawnProgram::finish() {
  for (const Value& value : values_) {
    if (value.retired || value.on[0].is_leaf()) continue;
    if (&value != &values_.back() && !dice_.one_in(4)) continue;
    const Value grad = lay_out(
        draw_values(dice_, value.on[0].shape(), -4, 4, 0.25).to(value.on[0].dtype()), mesh_);
    for (const int side : {0, 1}) {
      backward(value.on[side], {.grad = grad.on[side], .retain_graph = true});
    }
  }

  std::string problems;
  const auto compare = [&](const char* what, size_t i, const DTensor& found, const DTensor& wanted,
                           double tolerance) {
    const std::string problem = found.defined() != wanted.defined() ? "is missing on one side"
                                : wanted.defined()
                                    ? detail::difference(whole(found), wanted.local(), tolerance)
                                    : "";
    if (!problem.empty()) problems += what + std::to_string(i) + " " + problem + "\n";
  };
  for (size_t i = 0; i < values_.size(); ++i) {
    const auto& [on, exact, retired] = values_[i];
    if (retired) continue;
    compare("%", i, on[1], on[0], exact ? 0 : tolerance_);
    if (on[0].is_leaf()) compare("the gradient of %", i, on[1].grad(), on[0].grad(), tolerance_);
  }
  for (size_t i = 0; !problems.empty() && i < values_.size(); ++i) {
    const DTensor& x = values_[i].on[1];
    problems += "%" + std::to_string(i) + " = " + listing_[i] + ": " +
                std::string(to_string(x.dtype())) + to_string(x.layout()) + " on " +
                to_string(x.mesh()) + "\n";
  }
  return problems;
}

}  // namespace tessera::testing
