#include "tessera/inspect/rule_checker.h"

#include <algorithm>
#include <cmath>
#include <ostream>

#include "tessera/autograd/backward.h"
#include "tessera/base/detail/format.h"
#include "tessera/collectives/simulate.h"
#include "tessera/dtensor/distribute.h"
#include "tessera/inspect/detail/difference.h"
#include "tessera/inspect/detail/rule_cases.h"
#include "tessera/inspect/detail/terms.h"
#include "tessera/inspect/trace.h"
#include "tessera/ops/ops.h"
#include "tessera/ops/random.h"

namespace tessera {
namespace {

using namespace detail;

/// Whole tensors. An input that takes no gradient has an undefined one.
struct Outcome {
  std::vector<Tensor> results;
  std::vector<Tensor> grads;
};

/// The gradient that a result is given: unequal, of mixed sign, and exact in every dtype.
std::vector<double> weights(size_t result, int64_t count) {
  std::vector<double> values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = (static_cast<double>((i * 7 + result * 5) % 13) - 5.5) / 4;
  }
  return values;
}

double weighted_sum(const Outcome& outcome) {
  double total = 0;
  for (size_t i = 0; i < outcome.results.size(); ++i) {
    if (!is_floating(outcome.results[i].dtype())) continue;
    const std::vector<double> values = outcome.results[i].to_vector<double>();
    const std::vector<double> factors = weights(i, std::ssize(values));
    for (size_t j = 0; j < values.size(); ++j) {
      if (std::isfinite(values[j])) total += values[j] * factors[j];
    }
  }
  return total;
}

/// A function whose results are the gradients of `function`, with a history. The results' own
/// gradients depend on the inputs, so that a gradient function is differentiated by those too.
CheckedFunction gradients_of(const CheckedFunction& function, const Dims& constants) {
  return [&function, &constants](std::vector<DTensor> inputs) {
    std::vector<DTensor> varying;
    DTensor total = zeros({}, inputs[0].mesh(), {}, {.dtype = DType::float64});
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (!is_floating(inputs[i].dtype()) || constants.contains(i)) continue;
      varying.push_back(inputs[i].requires_grad());
      // So each has a gradient, also one that the function ignores.
      total = total + sum(inputs[i]) * 0;
    }
    size_t number = 0;
    for (const DTensor& y : function(inputs)) {
      const Tensor factors = Tensor::from(weights(number++, y.numel()), y.shape());
      if (!y.needs_grad()) continue;
      const DTensor wide = to(y, DType::float64);
      total = total + sum(wide * (1 + wide / 4) *
                          distribute_tensor(factors, y.mesh(), Placements(y.mesh().ndim()),
                                            {.from_own_copy = true}));
    }
    return varying.empty() ? varying : grad(total, varying, {.create_graph = true});
  };
}

class Checker {
 public:
  Checker(const CheckedFunction& function, const std::vector<Tensor>& inputs,
          const CheckRuleOptions& options)
      : function_(function), options_(options), alone_(inputs.size(), {Replicate()}) {
    for (const Tensor& x : inputs) inputs_.push_back(with_spare_bits(x));
  }

  RuleReport run() {
    simulate(1, [&](World& world) {
      const DeviceMesh mesh(world, {1});
      wanted_ = evaluate(inputs_, mesh, alone_, true);
      if (options_.finite_differences) check_slopes(mesh);
    });
    for (const std::vector<Tensor>* tensors : {&inputs_, &wanted_.results}) {
      for (const Tensor& x : *tensors)
        tolerance_ = std::max(tolerance_, detail::rounding_of(x.dtype()));
    }
    tolerance_ = options_.tolerance.value_or(tolerance_);
    for (const Shape& mesh : options_.meshes) {
      const std::vector<RuleCase> cases =
          rule_cases(inputs_, mesh, options_.drawn_cases, options_.seed);
      for (size_t next = 0;
           next < cases.size() && std::ssize(report_.failures) < options_.max_failures;) {
        next = run_until_failure(mesh, cases, next);
      }
    }
    return std::move(report_);
  }

 private:
  Outcome evaluate(const std::vector<Tensor>& inputs, const DeviceMesh& mesh,
                   const RuleCase& placements, bool with_gradients) const {
    manual_seed(options_.seed);
    std::vector<DTensor> operands;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const bool varies = is_floating(inputs[i].dtype()) && !options_.constants.contains(i);
      operands.push_back(with_unequal_terms(inputs[i], mesh, placements[i], options_.seed + i)
                             .requires_grad(with_gradients && varies));
    }
    const auto whole = [](const DTensor& x) { return x.detach().full_tensor().local(); };
    Outcome outcome;
    for (const DTensor& y : function_(operands)) {
      const Tensor grad = Tensor::from(weights(outcome.results.size(), y.numel()), y.shape());
      outcome.results.push_back(whole(y));
      if (!y.needs_grad()) continue;
      backward(y, {.grad = with_unequal_terms(grad, y.mesh(), Placements(y.mesh().ndim()), 0),
                   .retain_graph = true});
    }
    for (const DTensor& x : operands) {
      outcome.grads.push_back(!x.needs_grad()      ? Tensor()
                              : x.grad().defined() ? whole(x.grad())
                                                   : Tensor::zeros(x.shape(), x.dtype()));
    }
    return outcome;
  }

  void check_slopes(const DeviceMesh& mesh) {
    std::vector<Tensor> inputs = inputs_;
    for (Tensor& x : inputs) x = is_floating(x.dtype()) ? x.to(DType::float64) : x;
    const Outcome centre = evaluate(inputs, mesh, alone_, true);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!centre.grads[i].defined()) continue;
      const std::vector<double> grad = centre.grads[i].to_vector<double>();
      const std::vector<double> values = inputs[i].to_vector<double>();
      constexpr size_t kMostElements = 256;
      for (size_t at = 0; at < values.size(); at += values.size() / kMostElements + 1) {
        const auto slope = [&](double step) {
          std::vector<Tensor> moved = inputs;
          moved[i].mutable_data<double>()[at] += step;
          return (weighted_sum(evaluate(moved, mesh, alone_, false)) - weighted_sum(centre)) / step;
        };
        const double step = 1e-6 * std::max(std::abs(values[at]), 1.0);
        const double left = slope(-step);
        const double right = slope(step);
        const double middle = (left + right) / 2;
        const double scale = std::max(std::abs(middle), 1.0);
        // At a kink or a jump the gradient is a convention. There the sides disagree, or, where the
        // value lies half way up the jump, the slope changes with the step.
        const bool smooth =
            std::max(std::abs(left - right), std::abs(slope(2 * step) - right)) <= 1e-3 * scale;
        if (!smooth || std::abs(grad[at] - middle) <= 1e-5 * scale + std::abs(left - right)) {
          continue;
        }
        report_.failures.push_back(
            {mesh.shape(), alone_,
             text("the gradient of input {} has {} at {}, but finite differences give {:.6g}", i,
                  grad[at], unravel(static_cast<int64_t>(at), inputs[i].shape()), middle)});
        break;
      }
    }
  }

  void compare(std::string_view what, const std::vector<Tensor>& found,
               const std::vector<Tensor>& wanted) const {
    if (found.size() != wanted.size()) {
      fail("there are {} results, not {} as on one rank", found.size(), wanted.size());
    }
    for (size_t i = 0; i < found.size(); ++i) {
      const std::string problem =
          wanted[i].defined() ? difference(found[i], wanted[i], tolerance_) : "";
      if (!problem.empty()) fail("{} {} {} as on one rank", what, i, problem);
    }
  }

  /// Returns the case to go on with. Ranks run one at a time, so they may share the report.
  size_t run_until_failure(const Shape& shape, const std::vector<RuleCase>& cases, size_t first) {
    std::vector<size_t> at(numel(shape), first);
    size_t end = cases.size();
    try {
      simulate(static_cast<int>(at.size()), [&](World& world) {
        const DeviceMesh mesh(world, shape);
        std::optional<Trace> trace;
        if (world.rank() == 0) trace.emplace();
        for (size_t& next = at[world.rank()]; next < cases.size(); ++next) {
          const Outcome found = evaluate(inputs_, mesh, cases[next], true);
          compare("result", found.results, wanted_.results);
          compare("the gradient of input", found.grads, wanted_.grads);
          // Or a rank might run ahead, and fail in a later case than another is about to.
          mesh.communicator().barrier().wait();
        }
        if (!trace) return;
        for (const Trace::Op& op : trace->ops()) report_.ops.insert(op.name);
      });
    } catch (const Error& error) {
      const auto* of_rank = dynamic_cast<const RankError*>(&error);
      end = of_rank ? at[of_rank->rank()] : *std::min_element(at.begin(), at.end());
      end = std::min(end, cases.size() - 1);
      report_.failures.push_back({shape, cases[end++], error.what()});
    }
    report_.cases += static_cast<int64_t>(end - first);
    return end;
  }

  const CheckedFunction& function_;
  const CheckRuleOptions& options_;
  RuleCase alone_;
  std::vector<Tensor> inputs_;
  Outcome wanted_;
  double tolerance_ = 0;
  RuleReport report_;
};

}  // namespace

RuleReport check_rule(const CheckedFunction& function, const std::vector<Tensor>& inputs,
                      const CheckRuleOptions& options) {
  if (inputs.empty()) fail("check_rule: there are no inputs to lay out");
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined() || inputs[i].device() == Device::meta) {
      fail("check_rule: input {} has no values", i);
    }
  }
  for (const Shape& mesh : options.meshes) {
    check_shape("check_rule", mesh);
    if (mesh.empty() || numel(mesh) < 1 || numel(mesh) > kMaxSimulatedRanks) {
      fail("check_rule: the mesh {} must have 1 to {} ranks", mesh, kMaxSimulatedRanks);
    }
  }
  if (options.max_failures < 1) {
    fail("check_rule: max_failures is {}; give 1 or more", options.max_failures);
  }
  RuleReport report = Checker(function, inputs, options).run();
  if (!options.second_order || !report.passed()) return report;

  const CheckedFunction gradients = gradients_of(function, options.constants);
  RuleReport second = Checker(gradients, inputs, options).run();
  for (RuleFailure& failure : second.failures) failure.problem.insert(0, "in the second order, ");
  second.cases += report.cases;
  second.ops.merge(report.ops);
  return second;
}

std::string to_string(const RuleReport& report) {
  std::string lines = text("{} cases, {} failed", report.cases, report.failures.size());
  for (const RuleFailure& failure : report.failures) {
    lines +=
        text("\nmesh {}, inputs {}: {}", failure.mesh, join(failure.placements), failure.problem);
  }
  return lines;
}

std::ostream& operator<<(std::ostream& out, const RuleReport& report) {
  return out << to_string(report);
}

}  // namespace tessera
