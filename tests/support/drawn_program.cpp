#include "tests/support/drawn_program.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "tessera/autograd/backward.h"
#include "tessera/base/error.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/dtensor/local_values.h"
#include "tessera/inspect/detail/difference.h"
#include "tessera/inspect/detail/terms.h"
#include "tessera/nn/adamw.h"
#include "tessera/nn/clipping.h"
#include "tessera/nn/sgd.h"
#include "tessera/ops/ops.h"
#include "tessera/ops/random.h"
#include "tessera/ops/unary.h"

#include "tests/support/drawn_layout.h"
#include "tests/support/term_sizes.h"

namespace tessera::testing {
namespace {

using enum DType;
using Math = StepKind::Math;

/// Beyond these, rounding errors would outgrow the tolerance and programs would be slow.
constexpr double kLargestValue = 128;
constexpr int64_t kMostElements = 400;

Tensor draw_values(Dice& dice, const Shape& shape, int64_t low, int64_t high, double unit) {
  std::vector<double> values(numel(shape));
  for (double& value : values) value = unit * static_cast<double>(low + dice.below(high - low + 1));
  return Tensor::from(values, shape);
}

Tensor whole(const DTensor& x) { return x.detach().full_tensor().local(); }

}  // namespace

DrawnProgram::DrawnProgram(const World& world, uint64_t seed, bool extreme)
    : dice_(seed),
      mesh_(world, draw_mesh_shape(dice_, world.size())),
      extreme_(extreme),
      home_(dice_.one_in(4) ? mesh_[dice_.pick(mesh_.names())] : mesh_) {
  const Shape shape = draw_shape(dice_, 3);
  input(shape, dice_.pick<DType>({float64, float64, float64, float64, float32, float32, int64,
                                  int32, uint8, boolean}));
}

DTensor DrawnProgram::use(size_t value) {
  used_.push_back(value);
  return values_[value].on[side_];
}

Placements DrawnProgram::draw_placements(const Shape& shape, DType dtype, const DeviceMesh& mesh) {
  std::vector<ReduceOp> pending;
  if (dice_.one_in(extreme_ ? 1 : 3) && !detail::is_half(dtype)) {
    pending = {ReduceOp::sum, ReduceOp::sum, ReduceOp::max, ReduceOp::min};
    // The terms of these two would overflow, and a third of a term is rounded.
    if (!extreme_) pending.push_back(ReduceOp::prod);
    if (!extreme_ && is_floating(dtype) &&
        std::has_single_bit(static_cast<unsigned>(mesh.size()))) {
      pending.push_back(ReduceOp::avg);
    }
  }
  return DrawnLayout(dice_, shape, mesh.shape(), pending).placements();
}

void DrawnProgram::make_extreme(Value& value) {
  const double scale = std::ldexp(1, dice_.pick<int>({-60, -30, 0, 0, 0, 30, 60, 120}));
  for (DTensor& x : value.on) {
    std::vector<double> terms = x.local().to_vector<double>();
    for (double& term : terms) term *= scale;
    x = from_local(Tensor::from(terms, x.local().shape()).to(x.dtype()), x.mesh(), x.placements(),
                   {.shape = x.shape()});
  }
}

DrawnProgram::Value DrawnProgram::lay_out(const Tensor& whole, const DeviceMesh& mesh) {
  const Placements placements = draw_placements(whole.shape(), whole.dtype(), mesh);
  return {{detail::with_unequal_terms(whole, mesh_.local(), {Replicate()}, 0),
           detail::with_unequal_terms(whole, mesh, placements, dice_.below(1000))}};
}

DTensor DrawnProgram::add_input(const Shape& shape, DType dtype, int64_t low, int64_t high,
                                double unit) {
  if (side_ == 0) {
    const DeviceMesh mesh = dice_.one_in(10)  ? mesh_[dice_.pick(mesh_.names())]
                            : dice_.one_in(4) ? mesh_
                                              : home_;
    const bool is_wide = is_floating(dtype) && !detail::is_half(dtype);
    std::vector<double> drawn = draw_values(dice_, shape, low, high, unit).to_vector<double>();
    if (extreme_ && is_wide && dice_.one_in(3)) {
      for (double& value : drawn) {
        if (dice_.one_in(4)) value = std::copysign(std::numeric_limits<double>::infinity(), value);
      }
    }
    values_.push_back(lay_out(Tensor::from(drawn, shape).to(dtype), mesh));
    if (extreme_ && is_wide) make_extreme(values_.back());
    const bool varies = is_wide && !extreme_ && !dice_.one_in(4);
    for (const DTensor& x : values_.back().on) x.requires_grad(varies);
    listing_.emplace_back("input");
    if (dtype == float32) tolerance_ = 2e-3;
  }
  return use(next_input_++);
}

DTensor DrawnProgram::input(const Shape& shape, DType dtype) {
  if (is_floating(dtype)) return add_input(shape, dtype, -4, 4, 0.5);
  return add_input(shape, dtype, detail::traits_of(dtype).is_signed ? -3 : 0,
                   dtype == boolean ? 1 : 3, 1);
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
  return x.redistribute(mesh_, draw_placements(x.shape(), x.dtype(), mesh_));
}

DTensor DrawnProgram::read_on_one_slice(const DTensor& x) {
  const std::vector<int>& slice = x.mesh().ranks();
  const bool directly = coin();
  if (side_ == 1 && std::ranges::find(slice, 0) != slice.end()) {
    const NoGrad scope;
    (directly ? x : x != 0).to_vector<double>();
  }
  return clone(x);
}

void DrawnProgram::require_finite() const {
  for (const size_t used : used_) {
    if (!all(isfinite(values_[used].on[0])).item<bool>()) throw Error("an operand is not finite");
  }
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

std::optional<double> DrawnProgram::allowance_for(const StepKind& kind, const Value& result,
                                                  const std::vector<double>& sizes,
                                                  int pending) const {
  const DType dtype = result.on[0].dtype();
  if (!is_floating(dtype)) return 0;
  const double epsilon = dtype == float64 ? 0x1p-52 : 0x1p-23;
  if (kind.math == Math::rounds) return 64 * epsilon * largest_term(result.on[0]);
  if (kind.math != Math::sums && (kind.math != Math::exact || pending < 2)) return 0;
  // The largest term is an operand's, or a product of several.
  double largest = *std::ranges::max_element(sizes);
  double product = 1;
  for (const double size : sizes) product *= std::max(size, 1.0);
  if (product > 1 && kind.math == Math::sums) largest = product;
  if (largest * kMostElements > (dtype == float64 ? 1e300 : 1e38)) return std::nullopt;
  return kMostElements * epsilon * largest;
}

bool DrawnProgram::try_step(const StepKind& kind) {
  earlier_ = values_.size();
  operand_ = dice_.one_in(4) ? dice_.below(std::ssize(values_)) : earlier_ - 1;
  if (values_[operand_].retired || (extreme_ && kind.math == Math::mixes)) return false;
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
    if (detail::is_half(values_[used].on[0].dtype()) && kind.math != Math::moves) return give_up();
    line += " %" + std::to_string(used);
  }
  if (((kind.math == Math::jumps || extreme_) && !result.exact) ||
      result.on[0].numel() > kMostElements) {
    return give_up();
  }
  result.exact = result.exact && kind.math != Math::rounds && kind.math != Math::mixes;
  for (const double value : result.on[0].local().to_vector<double>()) {
    if (extreme_) break;
    if (!(std::abs(value) <= kLargestValue)) return give_up();
    result.exact = result.exact && value * 16 == std::floor(value * 16);
  }

  if (extreme_) {
    std::vector<double> sizes;
    int pending = 0;
    for (const size_t used : used_) {
      const DTensor& x = values_[used].on[1];
      sizes.push_back(largest_term(x));
      pending += x.layout().pending().empty() ? 0 : 1;
    }
    const std::optional<double> allowance = allowance_for(kind, result, sizes, pending);
    if (!allowance) return give_up();
    result.allowance = *allowance;
  }
  const Placements before = values_[operand_].on[1].placements();
  try {
    result.on[1] = run_side(kind, 1, seed);
  } catch (const Error& error) {
    throw Error(line + ": " + error.what());
  }
  if (changes_operand_ && result.on[1].placements() != before) {
    problems_ += line + " has changed the placements of its target\n";
  }
  if (extreme_ && result.exact) {
    result.exact = adds_up_exactly(result.on[1]) &&
                   (result.allowance == 0 ||
                    detail::difference(whole(result.on[1]), result.on[0].local(), 0).empty());
  }
  if (result.on[0].dtype() == float32) tolerance_ = 2e-3;
  values_[operand_].retired = changes_operand_;
  values_.push_back(result);
  listing_.push_back(line);
  return true;
}

void DrawnProgram::run_backward() {
  for (const Value& value : values_) {
    if (value.retired || value.on[0].is_leaf()) continue;
    if (&value != &values_.back() && !dice_.one_in(4)) continue;
    const Value grad = lay_out(
        draw_values(dice_, value.on[0].shape(), -4, 4, 0.25).to(value.on[0].dtype()), mesh_);
    for (const int side : {0, 1}) {
      backward(value.on[side], {.grad = grad.on[side], .retain_graph = true});
    }
  }
}

void DrawnProgram::change_in_place(const Value& parameter) {
  const DTensor& like = parameter.on[0];
  const Shape shape = like.shape().slice(dice_.below(like.ndim() + 1), like.ndim());
  const Value other = lay_out(draw_values(dice_, shape, -4, 4, 0.5).to(like.dtype()), mesh_);
  const auto change = dice_.pick(std::vector{add_, sub_, mul_, copy_});
  const bool of_gradient = dice_.one_in(2);
  const NoGrad scope;
  for (const int side : {0, 1}) {
    DTensor target = of_gradient ? parameter.on[side].grad() : parameter.on[side];
    const Placements before = target.placements();
    change(target, other.on[side]);
    if (target.placements() != before) problems_ += "an update has changed the placements\n";
  }
}

void DrawnProgram::train() {
  std::vector<const Value*> parameters;
  std::vector<DTensor> leaves[2];
  for (const Value& value : values_) {
    const auto has_gradient = [](const DTensor& x) { return x.is_leaf() && x.grad().defined(); };
    if (value.retired || !std::ranges::all_of(value.on, has_gradient)) continue;
    parameters.push_back(&value);
    for (const int side : {0, 1}) leaves[side].push_back(value.on[side]);
  }
  if (parameters.empty()) return;
  const bool adaptive = dice_.one_in(2);
  std::unique_ptr<nn::Optimizer> optimizers[2];
  for (const int side : {0, 1}) {
    // With a small eps, the rounding of a gradient near zero would decide the step.
    optimizers[side].reset(
        adaptive ? static_cast<nn::Optimizer*>(new nn::AdamW(leaves[side], {.lr = 0.1, .eps = 1}))
                 : new nn::SGD(leaves[side], {.lr = 0.1, .momentum = 0.5, .weight_decay = 0.25}));
  }
  for (int step = 0; step < 2; ++step) {
    change_in_place(*dice_.pick(parameters));
    const bool clips = dice_.one_in(3);
    for (const int side : {0, 1}) {
      if (clips) nn::clip_grad_norm_(leaves[side], 2);
      optimizers[side]->step();
    }
  }
}

std::string DrawnProgram::finish() {
  if (!extreme_) run_backward();
  std::string& problems = problems_;
  const auto compare = [&](const char* what, size_t i, const DTensor& found, const DTensor& wanted,
                           double tolerance, std::optional<double> absolute = {}) {
    const std::string problem =
        found.defined() != wanted.defined() ? "is missing on one side"
        : wanted.defined() ? detail::difference(whole(found), wanted.local(), tolerance, absolute)
                           : "";
    if (!problem.empty()) problems += what + std::to_string(i) + " " + problem + "\n";
  };
  for (size_t i = 0; i < values_.size(); ++i) {
    const auto& [on, exact, retired, allowance] = values_[i];
    if (retired) continue;
    if (extreme_) {
      compare("%", i, on[1], on[0], 0, allowance);
      continue;
    }
    compare("%", i, on[1], on[0], exact ? 0 : tolerance_);
    if (on[0].is_leaf()) compare("the gradient of %", i, on[1].grad(), on[0].grad(), tolerance_);
  }
  if (!extreme_) train();
  for (size_t i = 0; !extreme_ && i < values_.size(); ++i) {
    const Value& value = values_[i];
    if (value.retired || !value.on[0].is_leaf() || !value.on[0].needs_grad()) continue;
    compare("the trained %", i, value.on[1], value.on[0], tolerance_);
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
