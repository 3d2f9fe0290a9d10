// Random programs on random layouts against one rank: values and gradients.

#include "tessera/launch/launch.h"
#include "tessera/ops/ops.h"

#include "tests/support/drawn_program.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using enum DType;
using enum StepKind::Math;
using Program = DrawnProgram;
using Arg = const DTensor&;

Shape with_extent(Shape shape, int dim, int64_t extent) {
  shape[dim] = extent;
  return shape;
}

/// A drawn dim of `x`, and its extent. It throws where there is none.
struct Axis {
  Axis(Program& p, Arg x) : dim(p.dim(x)), extent(x.size(dim)) {}
  int dim;
  int64_t extent;
};

DTensor reshaped(Program& p, Arg x) {
  Shape shape;
  int64_t left = x.numel();
  for (int64_t more = p.between(0, 3); more > 0 && left > 0; --more) {
    shape.push_back(p.dice().divisor(left));
    left /= shape.back();
  }
  shape.push_back(left);
  return reshape(x, shape);
}

DTensor permuted(Program& p, Arg x) {
  Dims order;
  for (const int dim : p.dice().permutation(x.ndim())) order.push_back(dim);
  return permute(x, order);
}

/// An index for `gather` and `scatter`, at times smaller than `x` in the other dims.
DTensor picks(Program& p, Arg x, const Axis& a) {
  Shape shape = x.shape();
  for (int64_t& extent : shape) extent = p.dice().one_in(5) ? p.between(0, extent) : extent;
  return p.indices(with_extent(shape, a.dim, p.between(0, 5)), a.extent);
}

DTensor scattered(Program& p, Arg x, bool adds) {
  const Axis a(p, x);
  const DTensor index = picks(p, x, a);
  const DTensor source = p.input(index.shape(), x.dtype());
  return adds ? scatter_add(x, a.dim, index, source) : scatter(x, a.dim, index, source);
}

DTensor written(Program& p, Arg x) {
  const Axis a(p, x);
  const int64_t count = p.between(0, a.extent);
  const DTensor source = p.input(with_extent(x.shape(), a.dim, count), x.dtype());
  return write_slice_(p.target(), source, a.dim, p.between(0, a.extent - count));
}

/// A drawn index of each kind for some dims of `x`.
std::vector<indexing::Index> subscripts(Program& p, Arg x) {
  std::vector<indexing::Index> indices;
  for (int dim = 0; dim < x.ndim() && !p.dice().one_in(5); ++dim) {
    const int64_t extent = x.size(dim);
    if (p.dice().one_in(6)) indices.emplace_back(indexing::None);
    const int64_t kind = p.between(0, 4);
    if (kind == 0) indices.emplace_back(p.between(-extent, extent));
    if (kind == 1) indices.emplace_back(indexing::Slice());
    if (kind == 2) indices.emplace_back(indexing::Slice(p.between(-3, 2), {}, p.between(1, 3)));
    if (kind == 3) indices.emplace_back(p.indices(Shape::filled(p.dice().below(3), 2), extent));
    if (kind == 4) indices.emplace_back(p.input({extent}, boolean));
  }
  return indices;
}

DTensor assigned(Program& p, Arg x, bool accumulate) {
  const std::vector<indexing::Index> indices = subscripts(p, x);
  const DTensor values = p.input(p.coin() ? x.index(indices).shape() : Shape(), x.dtype());
  return index_put_(p.target(), indices, values, {accumulate});
}

DTensor reduced_by_index(Program& p, Arg x, ReduceOp op) {
  const Axis a(p, x);
  const DTensor index = picks(p, x, a);
  const DTensor source = p.input(index.shape(), x.dtype());
  return scatter_reduce(x, a.dim, index, source, op, {.include_self = p.coin()});
}

DTensor bagged(Program& p, Arg x, EmbeddingBagMode mode) {
  const DTensor ids = p.indices({3, 2}, x.size(0));
  const EmbeddingBagOptions options{.mode = mode,
                                    .sparse = mode != EmbeddingBagMode::max && p.coin()};
  return p.coin() ? embedding_bag(ids, x, options)
                  : embedding_bag(flatten(ids), x, sort(pad(p.indices({3}, 7), 0, 1, 0)).values,
                                  options);
}

/// Three operands with drawn labels: diagonals, sums, outer products and "...".
DTensor contracted(Program& p, Arg x) {
  const int unnamed = p.coin() ? 0 : static_cast<int>(p.between(0, x.ndim()));
  Shape extents = x.shape().slice(unnamed, x.ndim());
  std::string equation = "...";
  for (int i = 0; i < extents.size(); ++i) equation += static_cast<char>('a' + i);
  extents.push_back(p.between(1, 3));
  std::vector<DTensor> operands = {x};
  for (int64_t more = p.between(0, 2); more > 0; --more) {
    Shape shape;
    equation += ',';
    for (int64_t dims = p.between(0, 2); dims > 0; --dims) {
      const int label = p.dice().below(extents.size());
      equation += static_cast<char>('a' + label);
      shape.push_back(extents[label]);
    }
    operands.push_back(p.input(shape, x.dtype()));
  }
  // Whether an infinity meets a sum or each of its terms depends on the layout.
  p.require_finite();
  std::string result = "->...";
  for (const int label : p.dice().permutation(extents.size())) {
    const auto letter = static_cast<char>('a' + label);
    if (equation.find(letter) != std::string::npos && p.coin()) result += letter;
  }
  return einsum(p.coin() ? equation : equation + result, operands);
}

DTensor entropy(Program& p, Arg x) {
  const int dim = x.ndim() > 1 ? 1 : 0;
  const int64_t classes = x.size(dim);
  Shape rows = x.shape();
  rows.erase(dim);
  const DTensor target = p.indices(rows, classes);
  const DTensor weight = p.coin() ? DTensor() : abs(p.input({classes}, x.dtype()).detach()) + 1;
  return cross_entropy(x, target,
                       {weight, p.between(-1, 1), p.coin() ? 0 : 0.25, Reduction(p.between(0, 2))});
}

#define STEP(math, ...)                                                                            \
  {                                                                                                \
    #__VA_ARGS__, math,                                                                            \
        []([[maybe_unused]] Program& p, [[maybe_unused]] Arg x) -> DTensor { return __VA_ARGS__; } \
  }
/// A step along a drawn axis `a`.
#define ALONG(math, ...)                                   \
  {                                                        \
    #__VA_ARGS__, math, [](Program& p, Arg x) -> DTensor { \
      const Axis a(p, x);                                  \
      return __VA_ARGS__;                                  \
    }                                                      \
  }
#define ONE_OF(...) p.dice().pick(std::vector{__VA_ARGS__})

const std::vector<StepKind>& step_kinds() {
  static const std::vector<StepKind> kinds = {
      STEP(moves, p.moved(x)),
      STEP(moves, p.read_on_one_slice(x)),
      STEP(exact, p.read_on_one_slice(x) * 1),
      STEP(moves, reshaped(p, x)),
      STEP(moves, permuted(p, x)),
      STEP(moves, flatten(x, p.dim(x))),
      STEP(moves, squeeze(x)),
      STEP(moves, ONE_OF(clone, contiguous, detach)(x)),
      STEP(moves, flip(x, p.dims(x))),
      STEP(moves, ONE_OF(tril, triu)(x, p.between(-2, 2))),
      ALONG(moves, expand(unsqueeze(x, a.dim), with_extent(unsqueeze(x, a.dim).shape(), a.dim, 2))),
      ALONG(moves, unflatten(x, a.dim, {p.dice().divisor(std::max<int64_t>(a.extent, 1)), -1})),
      ALONG(moves, repeat_interleave(x, p.between(1, 3), a.dim)),
      ALONG(moves, slice(x, a.dim, p.between(-3, 2), p.between(2, 20), p.between(1, 3))),
      ALONG(moves, narrow(x, a.dim, a.extent / 3, a.extent / 2)),
      ALONG(moves, select(x, a.dim, p.between(-a.extent, a.extent))),
      ALONG(moves, p.dice().pick(chunk(x, p.between(1, 4), a.dim))),
      ALONG(moves, p.dice().pick(split(x, p.dice().divide(a.extent, 3), a.dim))),
      ALONG(moves, roll(x, p.between(-9, 9), a.dim)),
      ALONG(moves, pad(x, a.dim, p.between(-1, 3), p.between(-1, 3), 1)),
      ALONG(moves,
            cat({x, p.input(with_extent(x.shape(), a.dim, p.between(0, 4)), x.dtype()), x}, a.dim)),
      STEP(moves, stack({p.input(x.shape(), x.dtype()), x}, p.dim(x))),
      ALONG(moves, index_select(x, a.dim, p.indices({p.between(0, 6)}, a.extent))),
      ALONG(moves, gather(x, a.dim, picks(p, x, a))),
      STEP(moves, embedding(p.indices({2, 3}, x.size(0)), x, {.padding_idx = 0})),
      STEP(moves, scattered(p, x, false)),
      STEP(moves, written(p, x)),
      STEP(moves, where(p.input(x.shape(), boolean), x, p.partner(x))),
      STEP(moves, masked_fill(x, p.input({x.size(-1)}, boolean), 1)),
      STEP(moves, to(x, float64)),
      STEP(moves, x.index(subscripts(p, x))),
      STEP(moves, assigned(p, x, false)),
      STEP(moves, masked_select(x, p.input(x.shape(), boolean))),
      STEP(moves, masked_scatter(x, p.input(x.shape(), boolean), x)),
      STEP(moves, masked_fill_(p.target(), p.input({x.size(-1)}, boolean), 1)),
      STEP(moves, repeat(x, Shape::filled(x.ndim(), 2))),
      STEP(moves, diagonal(x, p.between(-2, 2), 0, -1)),
      STEP(moves, diag_embed(x, p.between(-1, 1))),
      STEP(sums, assigned(p, x, true)),
      STEP(sums, bagged(p, x, EmbeddingBagMode::sum)),
      STEP(mixes, bagged(p, x, EmbeddingBagMode::mean)),
      STEP(mixes, reduced_by_index(p, x, ReduceOp::avg)),
      STEP(jumps, bagged(p, x, EmbeddingBagMode::max)),
      STEP(jumps, reduced_by_index(p, x, p.coin() ? ReduceOp::max : ReduceOp::min)),
      STEP(jumps, nonzero(x)),
      STEP(jumps, unique(x)),
      STEP(jumps, searchsorted(sort(p.input({5}, x.dtype())).values, x, {p.coin()})),

      STEP(exact, ONE_OF(add, sub)(x, p.partner(x))),
      STEP(exact, ONE_OF(add, sub, mul)(p.partner(x), x)),
      STEP(exact, ONE_OF(add, sub, mul)(p.between(-2, 2), x)),
      STEP(exact, x / 2),
      STEP(exact, x * ONE_OF(-0x1p30, 0x1p126, 0x1p-30)),
      STEP(exact, (1 - x) * -0x1p30 + p.partner(x)),
      STEP(exact, ONE_OF(neg, square)(x)),
      STEP(sums, lerp(x, p.partner(x), p.partner(x))),
      STEP(exact, ONE_OF(add_, sub_, mul_)(p.target(), p.partner(x))),
      STEP(exact, div_(p.target(), -2)),
      STEP(exact, copy_(p.target(), p.input({x.size(-1)}, x.dtype()))),
      STEP(exact, fill_(p.target(), 1)),
      STEP(sums, sum(x, p.dims(x), {.keepdim = p.coin()})),
      STEP(sums, cumsum(x, p.dim(x))),
      STEP(sums, scattered(p, x, true)),
      ALONG(sums, index_add(x, a.dim, p.indices({3}, a.extent),
                            p.input(with_extent(x.shape(), a.dim, 3), x.dtype()))),
      STEP(sums, matmul(x, p.input({x.size(-1), p.between(1, 5)}, x.dtype()))),
      STEP(sums, matmul(p.input({2, 1, x.size(x.ndim() > 1 ? -2 : 0)}, x.dtype()), x)),
      STEP(sums, matmul(x, transpose(x, -1, -2))),
      STEP(sums, linear(x, p.input({3, x.size(-1)}, x.dtype()), p.input({3}, x.dtype()))),
      STEP(sums, contracted(p, x)),
      STEP(sums, bincount(p.indices({x.numel()}, 5), {.weights = flatten(x)})),
      STEP(exact, one_hot(p.indices(x.shape(), 3), 3)),
      STEP(exact, dropout(x, 0.5)),
      STEP(exact, x + randint_like(x, 0, 3)),
      STEP(exact, x * arange_like(x, -1)),

      STEP(rounds, ONE_OF(exp, expm1, sin, cos, tanh, erf, sigmoid, silu)(x)),
      STEP(rounds, ONE_OF(log, log1p, sqrt, rsqrt, reciprocal)(x * x + 1)),
      STEP(rounds, gelu(x, {.approximate = p.coin()})),
      STEP(rounds, x / (square(p.partner(x)) + 1)),
      STEP(rounds, pow(sigmoid(x) + 1, tanh(p.partner(x)))),
      STEP(mixes, mean(x, p.dims(x), {.keepdim = p.coin()})),
      STEP(mixes, var(x, p.dims(x), {.correction = 0, .keepdim = p.coin()})),
      STEP(mixes, stddev(cat({sigmoid(x), -1 - sigmoid(x)}), 0)),
      STEP(mixes, vector_norm(sigmoid(x) + 1, p.dims(x), {.ord = ONE_OF(1., 2., 3.)})),
      STEP(mixes, logsumexp(x, p.dims(x))),
      STEP(mixes, ONE_OF(softmax, log_softmax)(x, p.dim(x))),
      STEP(mixes, layer_norm(x, p.input({x.size(-1)}, x.dtype()), p.input({x.size(-1)}, x.dtype()),
                             {.eps = 0.5})),
      STEP(mixes, rms_norm(x, p.input({x.size(-1)}, x.dtype()), {.eps = 0.5})),
      STEP(mixes, entropy(p, x)),
      STEP(mixes, mse_loss(x, p.partner(x), {Reduction(p.between(0, 2))})),
      STEP(mixes, binary_cross_entropy_with_logits(x, rand_like(x), {.pos_weight = p.partner(x)})),
      STEP(rounds, x + randn_like(x)),
      STEP(mixes, prod(1 + tanh(x) / 2, p.dims(x))),

      STEP(jumps, ONE_OF(abs, sign, floor, relu, logical_not, isnan, isfinite)(x)),
      STEP(jumps, ONE_OF(maximum, minimum)(x, p.partner(x))),
      STEP(jumps, ONE_OF(eq, ne, lt, le, gt, ge, logical_and, logical_or)(x, p.partner(x))),
      STEP(jumps, ONE_OF(remainder, floor_divide)(x, ONE_OF(2, 4))),
      STEP(jumps, clamp(x, {.min = 0, .max = 1})),
      STEP(jumps, clamp_(p.target(), {.max = 1})),
      STEP(jumps, to(x, ONE_OF(boolean, int32, int64, float32))),
      STEP(jumps, to(x.detach(), ONE_OF(float16, bfloat16))),
      STEP(jumps, ONE_OF(amax, amin, any, all)(x, p.dims(x), {.keepdim = p.coin()})),
      STEP(jumps, prod(sign(x.detach()), p.dims(x))),
      STEP(jumps, ONE_OF(argmax, argmin)(x, p.coin() ? std::optional(p.dim(x)) : std::nullopt, {})),
      STEP(jumps, (p.coin() ? max(x, p.dim(x), {p.coin()}) : min(x, p.dim(x), {p.coin()})).values),
      STEP(jumps, sort(x, p.dim(x), {p.coin()}).values),
      STEP(jumps, argsort(x, p.dim(x), {p.coin()})),
      ALONG(jumps, topk(x, p.between(0, a.extent), a.dim, {p.coin()}).values),
      ALONG(jumps, topk(x, p.between(0, a.extent), a.dim, {p.coin()}).indices),
      STEP(jumps, bernoulli(clamp(x, {.min = 0.25, .max = 0.75}))),
      STEP(jumps, multinomial(abs(x) + 1, 2, {.replacement = p.coin()})),

      STEP(moves, movedim(x, p.dim(x), -1)),
      ALONG(moves, a.extent == 0 ? clone(x) : p.dice().pick(unbind(x, a.dim))),
      STEP(moves, p.dice().pick(meshgrid({flatten(x), p.input({2}, x.dtype())}))),
      STEP(moves, index_select(x, 0, randperm(x.size(0), x.mesh()))),
      STEP(sums, diff(x, 1, p.dim(x))),
      STEP(exact, outer(flatten(x), p.input({2}, x.dtype()))),
      STEP(rounds, ONE_OF(atan, sinh, cosh, asinh, exp2, erfc, mish, logsigmoid)(x)),
      STEP(rounds, ONE_OF(tan, asin, acos, atanh, erfinv)(tanh(x) / 2)),
      STEP(rounds, ONE_OF(acosh, log2, log10, lgamma)(x * x + 2)),
      STEP(rounds, p.coin() ? softplus(x, {.beta = 2}) : elu(x)),
      STEP(rounds, ONE_OF(atan2, hypot, logaddexp)(p.partner(x), x * x + 1)),
      STEP(mixes, ONE_OF(cumprod, logcumsumexp)(x, p.dim(x))),
      STEP(mixes, normalize(sigmoid(x) + 1, {.dim = p.dim(x)})),
      STEP(mixes, cosine_similarity(sigmoid(x) + 1, sigmoid(p.partner(x)) + 1, {.dim = -1})),
      STEP(mixes, huber_loss(x, p.partner(x), {Reduction(p.between(0, 2)), 0.7})),
      STEP(mixes, kl_div(x, sigmoid(p.partner(x)), {Reduction(p.between(0, 3))})),
      STEP(mixes, cross_entropy(x, rand_like(x), {.label_smoothing = 0.25})),
      STEP(mixes, nll_loss(x, p.indices({x.size(0)}, x.size(1)), {.ignore_index = 1})),
      STEP(jumps, ONE_OF(ceil, round, trunc, isinf, bitwise_not)(x)),
      STEP(jumps, p.coin() ? leaky_relu(x, 0.5) : nan_to_num(x, {0, 1, -1})),
      STEP(jumps, ONE_OF(bitwise_and, bitwise_or, bitwise_xor, logical_xor)(
                      to(x, int32), p.indices(x.shape(), 9))),
      STEP(jumps, ONE_OF(cummax, cummin)(x, p.dim(x)).values),
      STEP(jumps, ONE_OF(cummax, cummin)(x, p.dim(x)).indices),
      STEP(jumps, p.coin() ? median(x) : median(x, p.dim(x)).values),
      STEP(jumps, l1_loss(x, p.partner(x), {Reduction::none})),
  };
  return kinds;
}

void check_programs(bool extreme) {
  // 1,000 programs at the usual effort, with most where they are cheapest.
  const auto programs_on = [](int ranks) { return ranks <= 4 ? 250 : ranks == 6 ? 150 : 100; };
  const std::vector<StepKind>& kinds = step_kinds();
  std::vector<int64_t> taken(kinds.size());
  on_ranks({2, 3, 4, 6, 8}, [&](World& world) {
    // Each rank keeps its own, so that all draw alike.
    std::vector<bool> is_due(kinds.size());
    for (size_t kind = 0; kind < kinds.size(); ++kind)
      is_due[kind] = !extreme || kinds[kind].math != mixes;
    for (int count = 0; count < seed_count(programs_on(world.size())); ++count) {
      const uint64_t seed = count * 10 + world.size();
      INFO("seed ", seed);
      DrawnProgram program(world, seed, extreme);
      Dice dice(~seed);
      for (int steps = 2 + dice.below(6), tries = 0; steps > 0 && tries < 30; ++tries) {
        // Few operands suit some kinds, so those that have not run yet are preferred.
        int kind = dice.below(std::ssize(kinds));
        for (int more = 8; more > 0 && !is_due[kind]; --more) kind = dice.below(std::ssize(kinds));
        if (!program.try_step(kinds[kind])) continue;
        is_due[kind] = false;
        --steps;
        ++taken[kind];
      }
      const std::string problems = program.finish();
      CHECK_MESSAGE(problems.empty(), problems);
    }
  });
  if (find_launcher()) return;  // One size of world has too few programs for this.
  for (size_t kind = 0; kind < kinds.size(); ++kind) {
    if (extreme && kinds[kind].math == mixes) continue;
    CHECK_MESSAGE(taken[kind] > 0, "no program has ", std::string(kinds[kind].text));
  }
}

RANKS_TEST("random programs give the values, gradients and updates of one rank") {
  check_programs(false);
}

RANKS_TEST("random programs on huge, tiny and infinite values give the values of one rank") {
  check_programs(true);
}

}  // namespace
}  // namespace tessera::testing
