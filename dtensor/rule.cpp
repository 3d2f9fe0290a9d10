#include "tessera/dtensor/rule.h"

#include "tessera/base/detail/format.h"

namespace tessera {
namespace {

using detail::join;
using detail::text;

std::string name_of(Rule::Factor factor) {
  return factor >= 0 && factor < 26 ? std::string(1, static_cast<char>('a' + factor))
                                    : text("f{}", factor);
}

std::string term_text(const Rule::Term& term) {
  std::vector<std::string> dims;
  for (const Rule::Dim& dim : term) {
    std::vector<std::string> names;
    for (const Rule::Factor factor : dim.factors) names.push_back(name_of(factor));
    dims.push_back(names.empty() ? "1" : join(names, "*"));
    if (dim.part) {
      dims.back() += text("({} from {} by {})", dim.part->count, dim.part->start, dim.part->step);
    }
    if (dim.reach) dims.back() += text("(sliding over {})", dim.reach->extent);
  }
  return text("[{}]", join(dims));
}

int uses(const Rule::Term& term, Rule::Factor factor) {
  int count = 0;
  for (const Rule::Dim& dim : term) {
    count += static_cast<int>(std::ranges::count(dim.factors, factor));
  }
  return count;
}

}  // namespace

Rule::Dim Rule::Dim::product(const Dims& factors) {
  Dim dim(0);
  dim.factors = factors;
  return dim;
}

Rule::Dim Rule::Dim::window(Factor factor, Window window) {
  Dim dim(factor);
  dim.part = window;
  return dim;
}

Rule::Dim Rule::Dim::sliding(Factor factor, const Sliding& window) {
  const auto [extent, size, stride, dilation, padding, edge] = window;
  constexpr int64_t kMost = int64_t{1} << 30;
  if (std::min({size, stride, dilation}) < 1 ||
      std::max({size, stride, dilation, padding, -padding}) > kMost) {
    detail::fail(
        "Rule: a sliding window has size {}, stride {}, dilation {} and padding {}; the first "
        "three must be 1 or more, and none above 2^30",
        size, stride, dilation, padding);
  }
  if (extent == 0 && edge != PadMode::zeros)
    detail::fail("Rule: a dim without indices can only be padded with zeros");
  Dim dim(factor);
  dim.reach = {extent, stride, -padding, dilation * (size - 1) - padding, 1, edge};
  return dim;
}

Rule::Factor Rule::add(FactorInfo factor) {
  factors_.push_back(factor);
  return static_cast<Factor>(factors_.size() - 1);
}

Rule::Term Rule::free(const Shape& shape) {
  Term term;
  for (const int64_t size : shape) term.emplace_back(free(size));
  return term;
}

Rule::Term Rule::broadcast(const Term& term, const Shape& shape) {
  if (shape.size() > std::ssize(term)) {
    detail::fail("Rule: the shape {} has more dims than {}", shape, term_text(term));
  }
  Term own(term.end() - shape.size(), term.end());
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1 && extent(own[dim]) != 1) own[dim] = Dim::product({});
  }
  return own;
}

Rule::Term Rule::broadcast_operands(const Signature& call) {
  Shape shape;
  for (const Shape& own : call.shapes) shape = detail::broadcast_shapes(call.op, shape, own);
  Term term = free(shape);
  for (const Shape& own : call.shapes) operand(broadcast(term, own));
  return term;
}

Rule Rule::pointwise(const Signature& call) {
  DType dtype = call.dtypes.at(0);
  for (const DType own : call.dtypes) dtype = promote_types(dtype, own);
  Rule rule;
  const Term term = rule.broadcast_operands(call);
  return rule.result(term, dtype);
}

Rule& Rule::operand(Term term) {
  operands_.push_back(std::move(term));
  return *this;
}

Rule& Rule::result(Term term, DType dtype) {
  results_.push_back({std::move(term), dtype});
  return *this;
}

Rule& Rule::commutes_with(ReduceOp op, const Dims& operands) {
  permissions_.push_back({op, operands});
  return *this;
}

Rule& Rule::linear_in(const Dims& operands) {
  return commutes_with(ReduceOp::sum, operands).commutes_with(ReduceOp::avg, operands);
}

Rule& Rule::rearranges(const Dims& operands) {
  for (const ReduceOp op :
       {ReduceOp::sum, ReduceOp::avg, ReduceOp::max, ReduceOp::min, ReduceOp::prod}) {
    commutes_with(op, operands);
  }
  return allow_complex();
}

Rule& Rule::cuts_together(JointCut cut) {
  joint_cuts_.push_back(std::move(cut));
  return *this;
}

Rule& Rule::allow_complex() {
  allows_complex_ = true;
  return *this;
}

Rule& Rule::may_widen() {
  widens_ = true;
  return *this;
}

Rule& Rule::pin(int operand) {
  pinned_ = operand;
  return *this;
}

Rule& Rule::guarded(Guard guard) {
  for (Permission& permission : permissions_) permission.guard = guard;
  return *this;
}

Rule& Rule::updates(int operand) {
  in_place_ = true;
  return pin(operand);
}

Rule& Rule::work(double operations) {
  work_ = operations;
  return *this;
}

int64_t Rule::extent(const Dim& dim) const {
  int64_t size = 1;
  for (const Factor factor : dim.factors) {
    if (factor < 0 || factor >= std::ssize(factors_)) {
      detail::fail("Rule: it has no factor {}", factor);
    }
    size *= factors_[factor].extent;
  }
  if (dim.reach) return dim.reach->extent;
  return dim.part ? dim.part->count : size;
}

void Rule::check(const Signature& call) const {
  const auto refuse = [&](const std::string& fault) {
    detail::fail("{}: its rule, {}, {}", call.op, *this, fault);
  };
  const auto shape_of = [&](const Term& term) {
    Shape shape;
    for (const Dim& dim : term) {
      shape.push_back(extent(dim));
      for (const Factor factor : dim.factors) {
        if (uses(term, factor) > 1 && factors_[factor].role != Role::whole) {
          refuse(text("has {} twice in one tensor, so it must be whole", name_of(factor)));
        }
      }
    }
    return shape;
  };
  const auto count = static_cast<int>(call.shapes.size());
  if (std::ssize(operands_) != count || results_.empty()) {
    refuse(text("must describe {} operands and a result", count));
  }
  for (int i = 0; i < count; ++i) {
    const Shape described = shape_of(operands_[i]);
    if (described != call.shapes[i]) {
      refuse(text("gives operand {} the shape {}, but it has {}", i, described, call.shapes[i]));
    }
  }
  for (const Result& result : results_) {
    detail::check_shape(call.op, shape_of(result.term));
    for (Factor factor = 0; factor < std::ssize(factors_); ++factor) {
      if (factors_[factor].role == Role::free && uses(result.term, factor) == 0) {
        refuse(text("leaves the free factor {} out of a result; make it reduced or whole",
                    name_of(factor)));
      }
    }
  }
  Dims named = {pinned_.value_or(0)};
  for (const Permission& permission : permissions_) named.append(permission.operands);
  for (const int operand : named) {
    if (operand < 0 || operand >= count) refuse(text("names operand {} of {}", operand, count));
  }
  const auto slides = [](const Dim& dim) { return dim.reach.has_value(); };
  const auto has_sliding = [&](const Term& term) { return std::ranges::any_of(term, slides); };
  if (pinned_ && (std::ranges::any_of(operands_, has_sliding) ||
                  std::ranges::any_of(results_, has_sliding, &Result::term))) {
    refuse("has a sliding window, so it cannot pin an operand");
  }
}

std::string to_string(const Rule& rule) {
  std::vector<std::string> operands;
  std::vector<std::string> results;
  std::vector<std::string> roles;
  for (const Rule::Term& term : rule.operands()) operands.push_back(term_text(term));
  for (const Rule::Result& result : rule.results()) results.push_back(term_text(result.term));
  for (Rule::Factor factor = 0; factor < std::ssize(rule.factors()); ++factor) {
    const Rule::FactorInfo& info = rule.factors()[factor];
    if (info.role == Rule::Role::free) continue;
    roles.push_back(text("{}: {}", name_of(factor),
                         info.role == Rule::Role::whole ? "whole" : to_string(info.op)));
  }
  return text("{} -> {}{}{}", join(operands), join(results), roles.empty() ? "" : "; ",
              join(roles));
}

}  // namespace tessera
