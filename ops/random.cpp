#include "tessera/ops/random.h"

#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/composition.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/generator.h"
#include "tessera/ops/detail/making.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/slicing.h"
#include "tessera/ops/sorting.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;
using Kind = Distribution::Kind;

void check_bounds(std::string_view op, int64_t low, int64_t high, DType dtype) {
  if (low >= high) fail("{}: low, {}, must be below high, {}", op, low, high);
  const Tensor ends = Tensor::from<int64_t>(
      {low, low + (high - 1 > low ? 1 : 0), high - 1 - (high - 1 > low ? 1 : 0), high - 1});
  if (!identical(ends.to(dtype).to(DType::int64), ends)) {
    fail("{}: {} cannot hold every integer from {} to {}", op, dtype, low, high - 1);
  }
}

DTensor draw(std::string_view op, const Distribution& distribution, const DTensor& model,
             DType dtype) {
  if (distribution.kind <= Kind::normal && !is_floating(dtype)) {
    fail("{}: it needs a floating dtype, not {}; {}", op, dtype,
         is_complex(dtype) ? "draw the parts, and use make_complex" : "use randint");
  }
  if (distribution.kind == Kind::integers) {
    check_bounds(op, distribution.a.integer(), distribution.b.integer(), dtype);
  }
  return draw_with(next_draw(op, model), distribution, model, dtype);
}

DTensor draw_placed(std::string_view op, const Distribution& distribution, const Shape& shape,
                    const DeviceMesh& mesh, const Placements& placements, DType dtype) {
  check_is_whole(op, shape, mesh);
  return make_placed(op, shape, mesh, placements,
                     [&](const DTensor& model) { return draw(op, distribution, model, dtype); });
}

DTensor draw_like(std::string_view op, const Distribution& distribution, const DTensor& x,
                  const TensorOptions& options) {
  check_is_whole(op, x);
  return draw(op, distribution, like(x), options.dtype.value_or(x.dtype()));
}

/// Each weight over an exponential draw: the largest is at an index drawn in proportion to the
/// weights. Unlike a running sum, it rounds the same way on every mesh.
DTensor race(const DTensor& weights) {
  return where(weights > 0, weights / -log(rand_like(weights, {.dtype = DType::float64})), -1);
}

Rule masking_rule(const Signature& call) {
  return elementwise_rule(call).linear_in({0}).guarded(Rule::Guard::strict_only);
}

/// Of a tensor, which of its elements are kept, and their factor.
const MapDefinition kDrop("dropout", MapOp::scaled_product, masking_rule,
                          {{"bc",
                            [](At p) {
                              return map(kDrop, {p.g, p.b, p.c}, p.g.dtype());
                            }},
                           kFlat,
                           kFlat});

/// Every rank throws, wherever the fault lies.
void require(const DTensor& condition, std::string_view message) {
  refuse_any(logical_not(all(condition)), message);
}

}  // namespace

void manual_seed(uint64_t seed) { set_generator_state({seed, 0}); }

GeneratorState generator_state() { return RankContext::current().generator; }

void set_generator_state(GeneratorState state) {
  refuse_capture("manual_seed or set_generator_state",
                 "a replay draws on from where the generator stands; seed it outside");
  if (Staging::current().running) {
    fail(
        "manual_seed or set_generator_state: it is called inside run_pipeline; seed before the "
        "step");
  }
  refuse_in_draw_scope("manual_seed or set_generator_state");
  RankContext& context = RankContext::current();
  context.generator = state;
  ++context.seedings;
}

DTensor rand(const Shape& shape, const DeviceMesh& mesh, const Placements& placements,
             const TensorOptions& options) {
  return draw_placed("rand", {Kind::uniform, 0, 1}, shape, mesh, placements,
                     options.dtype.value_or(DType::float32));
}

DTensor randn(const Shape& shape, const DeviceMesh& mesh, const Placements& placements,
              const TensorOptions& options) {
  return draw_placed("randn", {Kind::normal, 0, 1}, shape, mesh, placements,
                     options.dtype.value_or(DType::float32));
}

DTensor randint(int64_t low, int64_t high, const Shape& shape, const DeviceMesh& mesh,
                const Placements& placements, const TensorOptions& options) {
  return draw_placed("randint", {Kind::integers, low, high}, shape, mesh, placements,
                     options.dtype.value_or(DType::int64));
}

DTensor randperm(int64_t count, const DeviceMesh& mesh, const Placements& placements,
                 const TensorOptions& options) {
  const Composition steps("randperm");
  if (count < 0) fail("randperm: the count is {}; give 0 or more", count);
  const DType dtype = options.dtype.value_or(DType::int64);
  if (count > 0) check_bounds("randperm", 0, count, dtype);
  check_is_whole("randperm", {count}, mesh);
  return make_placed("randperm", {count}, mesh, placements, [&](const DTensor& model) {
    // Keys of 62 bits hardly ever tie, and the sort is stable where they do.
    const DTensor keys =
        draw("randperm", {Kind::integers, 0, int64_t{1} << 62}, model, DType::int64);
    return laid_out_like("randperm", as_type(argsort(keys), dtype), model);
  });
}

DTensor rand_like(const DTensor& x, const TensorOptions& options) {
  return draw_like("rand_like", {Kind::uniform, 0, 1}, x, options);
}

DTensor randn_like(const DTensor& x, const TensorOptions& options) {
  return draw_like("randn_like", {Kind::normal, 0, 1}, x, options);
}

DTensor randint_like(const DTensor& x, int64_t low, int64_t high, const TensorOptions& options) {
  return draw_like("randint_like", {Kind::integers, low, high}, x, options);
}

DTensor bernoulli(const DTensor& probabilities) {
  const Composition steps("bernoulli");
  require_floating("bernoulli", probabilities);
  check_is_whole("bernoulli", probabilities);
  require(logical_and(probabilities >= 0, probabilities <= 1),
          "bernoulli: a probability is NaN or outside 0 to 1");
  return to(rand_like(probabilities, {.dtype = DType::float64}) < probabilities,
            probabilities.dtype());
}

DTensor dropout(const DTensor& x, double p) {
  const Composition steps("dropout");
  require_floating("dropout", x);
  if (!(p >= 0 && p <= 1)) fail("dropout: p is {}; it must be from 0 to 1", p);
  if (p == 0) return to(x, x.dtype());
  const DTensor kept =
      draw_like("dropout", {Kind::bernoulli, 1 - p, 0}, x, {.dtype = DType::boolean});
  const Pair scaled("dropout", x, p == 1 ? 0 : 1 / (1 - p));
  return map(kDrop, {x, kept, scaled.b}, x.dtype());
}

DTensor multinomial(const DTensor& weights, int64_t count, const MultinomialOptions& options) {
  const Composition steps("multinomial");
  require_floating("multinomial", weights);
  check_is_whole("multinomial", weights);
  if (weights.ndim() == 0 || count < 1) {
    fail("multinomial: it needs weights with a dim and a count of 1 or more, not {} and {}",
         weights.shape(), count);
  }
  const NoGrad scope;
  require(logical_and(weights >= 0, isfinite(weights)),
          "multinomial: a weight is negative, infinite or NaN");
  const int64_t needed = options.replacement ? 1 : count;
  const std::string too_few =
      text("multinomial: a row has fewer than {} weights above 0; draw fewer, or with replacement",
           needed);
  if (weights.size(-1) < needed) fail("{}", too_few);
  require(sum(weights > 0, -1) >= needed, too_few);
  if (!options.replacement) return topk(race(weights), count).indices;
  // In batches, so that memory does not grow with the count.
  const int64_t batch =
      std::max<int64_t>((int64_t{1} << 22) / std::max<int64_t>(weights.numel(), 1), 1);
  std::vector<DTensor> samples;
  for (int64_t first = 0; first < count; first += batch) {
    Shape shape = weights.shape();
    shape.insert(shape.size() - 1, std::min(batch, count - first));
    samples.push_back(argmax(race(expand(unsqueeze(weights, -2), shape)), -1));
  }
  return cat(samples, -1);
}

}  // namespace tessera
