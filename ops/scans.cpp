#include "tessera/ops/scans.h"

#include <limits>

#include "tessera/collectives/checks.h"
#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/reducing.h"
#include "tessera/ops/detail/scattering.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/indexing.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/slicing.h"
#include "tessera/ops/special.h"
#include "tessera/ops/unary.h"
#include "tessera/tensor/detail/scan_math.h"

namespace tessera {
namespace {

using namespace detail;

struct Scanning {
  int dim;
  MapOp step;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dim", dim);
    if (step != MapOp::add) writer.for_rule("step", step);
  }
};

Rule with_scan_result(Rule& rule, const Rule::Term& term, const Signature& call) {
  rule.result(term, call.dtypes[0]);
  const bool sums = call.attributes.size() == 1;
  return sums ? rule.linear_in({0}) : rule;
}

/// Running totals that start afresh with each run of the dim as it lies.
const BuiltIn<Scanning> kScanRuns({
    .name = "scan",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const Rule::Term term = rule.free(call.shapes[0]);
      return with_scan_result(rule.operand(term).pin(0), term, call);
    },
    .kernel =
        [](const Call& call, const Scanning& a) {
          Tensor out = call.empty();
          Selection part = select_all(out.shape());
          int64_t first = 0;
          for (const Run run : call.indices(a.dim)) {
            part[a.dim] = Runs::range(first, first + run.size());
            out.write(part, local::scan(call[0].select(part), a.dim, call.dtype(), a.step));
            first += run.size();
          }
          return out;
        },
});

/// The runs that all ranks hold of a cut dim, in their order.
struct NumberedRuns {
  /// The last index of each run.
  DTensor lasts;
  /// For each index, the number of its run. It is cut like the dim.
  DTensor numbers;
};

NumberedRuns number_runs(const DTensor& x, int dim) {
  const DimLayout& layout = x.layout().dims()[dim];
  const DeviceMesh& mesh = x.mesh();
  std::vector<int64_t> lasts;
  for_each_along(mesh.shape(), layout.mesh_dims(), origin(mesh.shape()), [&](const Coordinate& at) {
    for (const Run run : layout.indices(at)) lasts.push_back(run.end - 1);
  });
  std::ranges::sort(lasts);
  std::vector<int64_t> numbers;
  for (const Run run : layout.indices(grid_of(mesh).at)) {
    numbers.insert(numbers.end(), run.size(),
                   std::ranges::lower_bound(lasts, run.begin) - lasts.begin());
  }
  const Device device = shard_device(mesh);
  return {wrap(Tensor::from(lasts).to(device), mesh,
               Layout::replicated({std::ssize(lasts)}, mesh.shape())),
          wrap(Tensor::from(numbers).to(device), mesh, like(x, dim).layout())};
}

DTensor continued(MapOp step, const DTensor& before, const DTensor& within_run) {
  if (step == MapOp::add) return add_term(within_run, before);
  if (step == MapOp::mul) return before * within_run;
  if (step == MapOp::logaddexp) return logaddexp(before, within_run);
  return step == MapOp::maximum ? maximum(before, within_run) : minimum(before, within_run);
}

/// Along a cut dim, each run goes on from the total of the runs before it.
Tensors across_ranks(const Tensors& operands, const Scanning& a) {
  const DTensor& x = operands[0];
  if (x.numel() == 0) return {x};
  const bool is_real = is_floating(x.dtype());
  // One run's product may overflow float32 where the running product does not.
  const DTensor terms = is_real && a.step == MapOp::mul ? as_type(x, DType::float64) : widened(x);
  const DTensor within_runs = kScanRuns({terms}, a);
  const auto [lasts, numbers] = number_runs(within_runs, a.dim);
  const DTensor totals = with_nothing_pending(index_select(within_runs, a.dim, lasts));
  const Scalar start = is_real ? Scalar(scan_start<double>(a.step)) : scan_start<int64_t>(a.step);
  const DTensor before = kScanRuns({pad(totals, a.dim, 1, -1, start)}, a);
  return {as_type(continued(a.step, index_select(before, a.dim, numbers), within_runs), x.dtype())};
}

OpDefinition<Scanning>::Parts scan_op(std::string_view name,
                                      Gradients (*gradient)(const OpBackward&, const Scanning&),
                                      std::vector<GradientUses> uses = {}) {
  return {
      .name = name,
      .rule = [](const Signature& call) -> Rule {
        Rule rule;
        const Rule::Term term = with_whole_dims(rule, call.shapes[0], {attribute_as<int>(call, 0)});
        return with_scan_result(rule.operand(term), term, call);
      },
      .kernel = [](const Call& call,
                   const Scanning& a) { return local::scan(call[0], a.dim, call.dtype(), a.step); },
      .gradient = gradient,
      .uses = std::move(uses),
      .composition = across_ranks,
  };
}

/// The sum of each element and those after it.
DTensor sums_to_end(const DTensor& x, int dim) { return flip(cumsum(flip(x, dim), dim), dim); }

Gradients cumsum_gradient(const OpBackward& backward, const Scanning& a) {
  return {sums_to_end(backward.grad(), a.dim)};
}

const BuiltIn<> kCumprodToFirstOrder(right_to_first_order("cumprod"));

/// The gradient of the running `products` of x up to its first zero and at that, after which it is
/// zero.
struct ProductSlopes {
  ProductSlopes(const DTensor& x, const DTensor& products, const DTensor& grad, int dim) {
    const DTensor is_zero = x == 0;
    const DTensor zeros = cumsum(is_zero, dim);
    is_first_zero = logical_and(is_zero, zeros == 1);
    const DTensor is_before = zeros == 0;
    is_after = logical_not(logical_or(is_before, is_first_zero));
    without_first_zero = where(is_first_zero, 1, x);
    const DTensor before = sums_to_end(grad * products, dim) / where(is_before, x, 1);
    products_without = cumprod(without_first_zero, dim);
    const DTensor at_zero = sums_to_end(grad * products_without, dim);
    slopes = where(is_before, before, where(is_first_zero, at_zero, 0));
  }

  DTensor is_first_zero;
  DTensor is_after;
  DTensor without_first_zero;
  DTensor products_without;
  DTensor slopes;
};

Gradients cumprod_gradient(const OpBackward& backward, const Scanning& a) {
  const DTensor x = widened(with_nothing_pending(backward.operand(0)));
  const ProductSlopes own(x, widened(backward.result()), backward.grad(), a.dim);
  if (!should_record({x})) return {own.slopes};
  // After the first zero the slope is that zero times the slope without it, and so changes with it.
  const DTensor zero = sum(where(own.is_first_zero, x, 0), a.dim, {.keepdim = true});
  const DTensor without =
      ProductSlopes(own.without_first_zero, own.products_without, backward.grad(), a.dim).slopes;
  return {own.slopes + kCumprodToFirstOrder({zero}) * where(own.is_after, without, 0)};
}

struct Toward {
  int dim;
  bool end;

  void describe(AttributeWriter& writer) const {
    writer.for_kernel("dim", dim);
    writer.for_kernel("to_end", end);
  }
};

/// Of g, p and q: at each i, the sum of g[j] * exp(p[i] + q[j]) over j from i toward one end. Its
/// gradients are of the same form.
const BuiltIn<Toward> kExponentialSums({
    .name = "logcumsumexp_backward",
    .gradient = [](const OpBackward& backward, const Toward& a) -> Gradients {
      const DTensor by_g = kExponentialSums(
          {backward.grad(), backward.operand(2), backward.operand(1)}, {a.dim, !a.end});
      return {by_g, backward.grad() * backward.result(), backward.operand(0) * by_g};
    },
    .uses = {{.operands = {0, 1, 2}, .results = {0}}},
    .composition = [](const Tensors& x, const Toward& a) -> Tensors {
      const auto turned = [&](const DTensor& y) { return a.end ? flip(y, a.dim) : y; };
      // exp(q) alone may overflow, so the terms of each sign are summed as logarithms.
      const auto positive_part = [&](const DTensor& g) {
        const DTensor terms =
            where(g <= 0, -std::numeric_limits<double>::infinity(), log(g) + x[2]);
        return exp(turned(logcumsumexp(turned(terms), a.dim)) + x[1]);
      };
      const DTensor g = with_nothing_pending(x[0]);
      // The logarithm of no terms is infinite, which is no fault of the program's.
      const CheckMode checks({.finite = false, .replicas = current_checks().replicas});
      return {positive_part(g) - positive_part(-g)};
    },
});

Gradients logcumsumexp_gradient(const OpBackward& backward, const Scanning& a) {
  return {kExponentialSums(
      {widened(backward.grad()), widened(backward.operand(0)), -widened(backward.result())},
      {a.dim, true})};
}

const BuiltIn<Scanning> kCumsum(scan_op("cumsum", cumsum_gradient, uses_nothing()));
const BuiltIn<Scanning> kCumprod(scan_op("cumprod", cumprod_gradient));
const BuiltIn<Scanning> kLogcumsumexp(scan_op("logcumsumexp", logcumsumexp_gradient));
const BuiltIn<Scanning> kRunningExtremes(scan_op("scan", nullptr));

/// Adds each element of the second operand at its index in the first, if this rank has that index.
OpShards add_at_held_indices(const Call& call, const Along& a) {
  Tensor out = Tensor::zeros(call.shape(), call.dtype(), call.device());
  const int64_t extent = call.signature().shapes[0][a.dim];
  local::scatter(out, a.dim, local::locate("cummax", call[0], call.indices(a.dim), extent), call[1],
                 ReduceOp::sum);
  return out;
}

const BuiltIn<Along> kAddWithinRuns({
    .name = "running_extreme_backward",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const Rule::Term term = rule.free(call.shapes[0]);
      return rule.operand(term).pin(0).operand(term).result(term, call.dtypes[1]);
    },
    .kernel = add_at_held_indices,
});

/// The elements of a run whose extreme lies before that run all have the index that its first has.
/// So only one sum and one index travel for each run.
Tensors add_across_ranks(const Tensors& x, const Along& a) {
  const DTensor& indices = x[0];
  if (indices.numel() == 0) return {x[1]};
  const DTensor grad = widened(with_nothing_pending(x[1]));
  const auto [lasts, numbers] = number_runs(indices, a.dim);
  const DTensor firsts = pad(lasts + 1, 0, 1, -1);
  const DTensor is_earlier = indices < along(index_select(firsts, 0, numbers), a.dim, grad.ndim());
  const DTensor targets = with_nothing_pending(index_select(indices, a.dim, firsts));
  const DTensor nothing = zeros_like(targets, {.dtype = grad.dtype()});
  const DTensor sums =
      with_nothing_pending(index_add(nothing, a.dim, numbers, where(is_earlier, grad, 0)));
  const DTensor own = kAddWithinRuns({indices, where(is_earlier, 0, grad)}, a);
  return {
      as_type(own + scatter_into_zeros(like(indices, a.dim), a.dim, targets, sums), x[1].dtype())};
}

/// Of the indices of running extremes and their gradient.
const BuiltIn<Along> kRunningExtremeBackward({
    .name = "running_extreme_backward",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const Rule::Term term = with_whole_dims(rule, call.shapes[0], {attribute_as<int>(call, 0)});
      return rule.operand(term).operand(term).result(term, call.dtypes[1]);
    },
    .kernel = add_at_held_indices,
    .gradient = [](const OpBackward& backward, const Along& a) -> Gradients {
      return {{}, gather(backward.grad(), a.dim, backward.operand(0))};
    },
    .uses = {{.operands = {0}}},
    .composition = add_across_ranks,
});

/// An op that gives running extremes and their indices.
OpDefinition<Scanning>::Parts running_extreme_op(std::string_view name) {
  return {
      .name = name,
      .gradient = [](const OpBackward& backward, const Scanning& a) -> Gradients {
        return {kRunningExtremeBackward({backward.result(1), backward.grad()}, {a.dim})};
      },
      .uses = {{.results = {1}}},
      .composition = [](const Tensors& operands, const Scanning& a) -> Tensors {
        const DTensor x = with_nothing_pending(operands[0]);
        const DTensor values = kRunningExtremes({x}, a);
        const DTensor leads = logical_or(x == values, isnan(x));
        const DTensor own = where(leads, along(arange_like(x, a.dim), a.dim, x.ndim()), 0);
        return {values, kRunningExtremes({own}, {a.dim, MapOp::maximum})};
      },
  };
}

const BuiltIn<Scanning> kCummax(running_extreme_op("cummax"));
const BuiltIn<Scanning> kCummin(running_extreme_op("cummin"));

/// A tensor without dims is scanned as one element.
Tensors scanned(const BuiltIn<Scanning>& op, MapOp step, const DTensor& x, int dim) {
  const Composition steps(op.name());
  dim = wrap_dim(op.name(), dim, std::max(x.ndim(), 1));
  if (x.ndim() > 0) return op.apply({x}, {dim, step});
  Tensors results = op.apply({unsqueeze(x, 0)}, {dim, step});
  for (DTensor& y : results) y = squeeze(y);
  return results;
}

DTensor in_total_type(const DTensor& x) { return is_floating(x.dtype()) ? x : widened(x); }

}  // namespace

DTensor cumsum(const DTensor& x, int dim) {
  const Composition steps("cumsum");
  return scanned(kCumsum, MapOp::add, in_total_type(x), dim)[0];
}

DTensor cumprod(const DTensor& x, int dim) {
  const Composition steps("cumprod");
  return scanned(kCumprod, MapOp::mul, in_total_type(x), dim)[0];
}

DTensor logcumsumexp(const DTensor& x, int dim) {
  require_floating("logcumsumexp", x);
  return scanned(kLogcumsumexp, MapOp::logaddexp, x, dim)[0];
}

ValuesAndIndices cummax(const DTensor& x, int dim) {
  const Tensors results = scanned(kCummax, MapOp::maximum, x, dim);
  return {results[0], results[1]};
}

ValuesAndIndices cummin(const DTensor& x, int dim) {
  const Tensors results = scanned(kCummin, MapOp::minimum, x, dim);
  return {results[0], results[1]};
}

DTensor diff(const DTensor& x, int64_t n, int dim) {
  const Composition steps("diff");
  dim = wrap_dim("diff", dim, x.ndim());
  if (n < 0) fail("diff: n is {}; give 0 or more, and the dim as the third argument", n);
  DTensor y = to(x, x.dtype());
  for (int64_t left = std::min(n, x.shape()[dim]); left > 0; --left) {
    const DTensor later = slice(y, dim, 1, {});
    const DTensor earlier = slice(y, dim, {}, -1);
    y = x.dtype() == DType::boolean ? later != earlier : later - earlier;
  }
  return y;
}

}  // namespace tessera
