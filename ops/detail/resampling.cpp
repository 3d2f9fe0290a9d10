#include "tessera/ops/detail/resampling.h"

#include <bit>
#include <cmath>

#include "tessera/ops/detail/sliding.h"

namespace tessera::detail {
namespace {

/// From `from` indices to `to`, or the transpose of that.
struct Resample {
  int dim;
  int64_t from;
  int64_t to;
  Resampling method;
  bool transposed = false;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dim", dim);
    writer.for_rule("from", from);
    writer.for_rule("to", to);
    writer.for_rule("method", method);
    writer.for_rule("transposed", transposed);
  }

  /// PyTorch finds the nearest index in float32, which can be off by one at other ratios.
  bool is_ratio_exact() const {
    return from % to == 0 ||
           (to % from == 0 && std::has_single_bit(static_cast<uint64_t>(to / from)));
  }

  Reach reach() const {
    if (method == Resampling::average) return {from, from, 0, from - 1, to};
    // The middle of the new index i lies at the old position (i + 1/2) * from / to - 1/2.
    if (method == Resampling::linear)
      return {from, 2 * from, from - to, from + to, 2 * to, PadMode::replicate};
    const int64_t margin = is_ratio_exact() ? 0 : to;
    return {from, from, -margin, margin, to, PadMode::replicate};
  }
};

/// For each of a rank's new indices, `count` positions in its window and their weights. Position -1
/// stands for none.
struct Samples {
  Samples(const Resample& a, const Runs& held, DType dtype, const Tensor& like) {
    const Reach reach = a.reach();
    const Run own = only_run(held);
    const int64_t start = reached(reach, own).begin;
    count = a.method == Resampling::average  ? ceil_div(a.from, a.to) + (a.from % a.to == 0 ? 0 : 1)
            : a.method == Resampling::linear ? 2
                                             : 1;
    std::vector<int64_t> places;
    std::vector<double> shares;
    for (int64_t i = own.begin; i < own.end; ++i) {
      Run read = reached(reach, {i, i + 1});
      if (a.method == Resampling::nearest && !a.is_ratio_exact()) {
        const float nearest = std::floor(static_cast<float>(i) *
                                         (static_cast<float>(a.from) / static_cast<float>(a.to)));
        read.begin = std::clamp(static_cast<int64_t>(nearest), read.begin, read.end - 1);
      }
      const double beyond =
          static_cast<double>(i * reach.step + reach.first - read.begin * reach.divisor) /
          static_cast<double>(reach.divisor);
      for (int64_t k = 0; k < count; ++k) {
        const double linear = k == 0 ? 1 - beyond : beyond;
        shares.push_back(a.method == Resampling::linear ? linear
                                                        : 1 / static_cast<double>(read.size()));
        places.push_back(k < read.size() ? read.begin + k - start : -1);
      }
    }
    const Shape along = with_extent(Shape::filled(like.ndim(), 1), a.dim, std::ssize(places));
    positions = Tensor::from(places, along).to(like.device());
    if (a.method != Resampling::nearest)
      weights = Tensor::from(shares, along).to(dtype).to(like.device());
  }

  Tensor weighted(const Tensor& x) const {
    return weights.defined() ? local::map(MapOp::mul, x.dtype(), {&x, &weights}) : x;
  }

  int64_t count;
  Tensor positions;
  Tensor weights;
};

/// `shape` with a dim of `count` after `dim`.
Shape with_taps(const Shape& shape, int dim, int64_t count) {
  Shape longer = shape.slice(0, dim + 1);
  longer.push_back(count);
  longer.append(shape.slice(dim + 1, shape.size()));
  return longer;
}

Tensor gather_samples(const Call& call, const Resample& a) {
  const HaloedOperand x(call, 0);
  if (numel(call.shape()) == 0) return call.empty();
  const Samples samples(a, call.indices(a.dim), call.dtype(), call[0]);
  Tensor terms = samples.weighted(local::gather(x.read(x.window()), a.dim, samples.positions));
  if (samples.count == 1) return terms;
  return local::reduce(ReduceOp::sum, terms.reshape(with_taps(call.shape(), a.dim, samples.count)),
                       {a.dim + 1}, call.dtype())
      .reshape(call.shape());
}

Tensor scatter_samples(const Call& call, const Resample& a) {
  Tensor window = Tensor::zeros(call.shape(), call.dtype(), call.device());
  const Shape& shape = call[0].shape();
  if (numel(shape) == 0) return window;
  const Samples samples(a, call.indices(a.dim), call.dtype(), call[0]);
  const Tensor repeated = call[0]
                              .reshape(with_taps(shape, a.dim, 1))
                              .expand(with_taps(shape, a.dim, samples.count))
                              .reshape(with_extent(shape, a.dim, shape[a.dim] * samples.count));
  local::scatter(window, a.dim, samples.positions, samples.weighted(repeated), ReduceOp::sum);
  return window;
}

Rule resample_rule(const Signature& call) {
  const Attributes& of = call.attributes;
  const Resample a{static_cast<int>(of[0]), of[1], of[2], static_cast<Resampling>(of[3]),
                   of[4] != 0};
  Rule rule;
  const Rule::Term made = rule.free(with_extent(call.shapes[0], a.dim, a.to));
  Rule::Term given = made;
  given[a.dim] = reaching(a.dim, a.reach());
  return rule.operand(a.transposed ? made : given)
      .result(a.transposed ? given : made, call.dtypes[0]);
}

const BuiltIn<Resample> kResample({
    .name = "resample",
    .rule = resample_rule,
    .kernel =
        [](const Call& call, const Resample& a) {
          return a.transposed ? scatter_samples(call, a) : gather_samples(call, a);
        },
    .gradient = [](const OpBackward& backward, const Resample& a) -> Gradients {
      return {kResample({backward.grad()}, {a.dim, a.from, a.to, a.method, !a.transposed})};
    },
    .uses = uses_nothing(),
});

}  // namespace

DTensor resample(const DTensor& x, int dim, int64_t extent, Resampling method) {
  return kResample({x}, {dim, x.size(dim), extent, method});
}

}  // namespace tessera::detail
