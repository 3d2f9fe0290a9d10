// Attention with a bias, a mask, ALiBi's slopes, a soft cap and sinks.

#include <algorithm>
#include <cmath>

#include "tessera/base/rank_context.h"
#include "tessera/tessera.h"

#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using Tensors = std::vector<DTensor>;

constexpr AttentionMethod kAllMethods[] = {
    AttentionMethod::automatic,       AttentionMethod::ring,
    AttentionMethod::all_gather,      AttentionMethod::ulysses,
    AttentionMethod::ulysses_in_ring, AttentionMethod::gather_queries};

/// Among a problem's tensors. Those up to the sinks have gradients.
enum Slot : uint8_t { kQ, kK, kV, kBias, kSinks, kMask, kSlopes, kDocuments, kSeed, kSlots };

struct ScoresProblem {
  /// Undefined where it has none.
  std::vector<Tensor> tensors = std::vector<Tensor>(kSlots);
  AttentionOptions options = {};

  DTensor fused(const Tensors& x) const {
    AttentionOptions all = options;
    all.documents = x[kDocuments];
    all.bias = x[kBias];
    all.mask = x[kMask];
    all.alibi_slopes = x[kSlopes];
    all.sinks = x[kSinks];
    return attention(x[kQ], x[kK], x[kV], all);
  }

  /// The definition, with exponentials that are not shifted.
  DTensor naive(const Tensors& x) const {
    const DeviceMesh& mesh = x[kQ].mesh();
    const int64_t group = x[kQ].size(1) / x[kK].size(1);
    const int64_t keys = x[kK].size(2);
    const DTensor position = arange(x[kQ].size(2), mesh) + (keys - x[kQ].size(2));
    const DTensor gap = unsqueeze(position, 1) - arange(keys, mesh);
    const auto by_head = [](const DTensor& y) { return reshape(y, {-1, 1, 1}); };
    DTensor scores = matmul(x[kQ], transpose(repeat_interleave(x[kK], group, 1), 2, 3)) /
                     std::sqrt(static_cast<double>(x[kQ].size(3)));
    if (options.softcap) scores = tanh(scores / *options.softcap) * *options.softcap;
    if (x[kBias].defined()) scores = scores + x[kBias];
    if (x[kSlopes].defined()) scores = scores - by_head(x[kSlopes]) * abs(gap);
    DTensor terms = exp(scores);
    if (options.causal) terms = terms * logical_and(gap >= 0, gap < options.window.value_or(keys));
    if (x[kMask].defined()) terms = terms * x[kMask];
    if (const DTensor& ids = x[kDocuments]; ids.defined()) {
      terms =
          terms * unsqueeze(unsqueeze(index_select(ids, 1, position), 2) == unsqueeze(ids, 1), 1);
    }
    DTensor total = sum(terms, -1, {.keepdim = true});
    if (x[kSinks].defined()) total = total + exp(by_head(x[kSinks]));
    return matmul(dropout(terms / where(total == 0, 1, total), options.dropout),
                  repeat_interleave(x[kV], group, 1));
  }

  /// `placements(slot)` says where each tensor lies; by default they are float64 replicas.
  Tensors placed(const DeviceMesh& mesh,
                 const std::function<Placements(int)>& placements = {}) const {
    Tensors x(kSlots);
    for (int i = 0; i < kSlots; ++i) {
      if (!tensors[i].defined()) continue;
      const bool widens = !placements && is_floating(tensors[i].dtype());
      x[i] = distribute_tensor(widens ? tensors[i].to(DType::float64) : tensors[i], mesh,
                               placements ? placements(i) : Placements(mesh.ndim()),
                               {.from_own_copy = true});
      if (i <= kSinks) x[i].requires_grad();
    }
    return x;
  }
};

/// The result and its gradients, or with `twice` the gradients of a function of those.
Tensors results_of(const DTensor& y, const Tensors& x, bool twice = false) {
  Tensors leaves;
  std::copy_if(x.begin(), x.begin() + kSinks + 1, std::back_inserter(leaves),
               [](const DTensor& leaf) { return leaf.defined(); });
  Tensors all = grad(sum(y * x[kSeed]), leaves, {.create_graph = twice});
  if (twice) {
    DTensor penalty = sum(sin(y));
    for (const DTensor& first : all) penalty = penalty + sum(sin(first));
    all = grad(penalty, leaves);
  }
  all.push_back(y.detach());
  return all;
}

double largest_gap(const Tensors& found, const Tensors& wanted) {
  double largest = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    largest = std::max(
        largest, distance(found.at(i).full_tensor().local(), wanted[i].full_tensor().local()));
  }
  return largest;
}

double error_of(const ScoresProblem& problem, const Tensors& x, bool twice = false) {
  manual_seed(2);
  const Tensors found = results_of(problem.fused(x), x, twice);
  manual_seed(2);
  const Tensors whole = problem.placed(x[kQ].mesh().local());
  return largest_gap(found, results_of(problem.naive(whole), whole, twice));
}

Tensor drawn_values(Dice& dice, const Shape& shape, DType dtype, int hidden_one_in = 0) {
  std::vector<double> values(numel(shape));
  for (double& value : values) {
    value =
        hidden_one_in > 0 && dice.one_in(hidden_one_in) ? -INFINITY : dice.below(2001) / 1000.0 - 1;
  }
  return Tensor::from(values, shape).to(dtype);
}

/// With everything, for [batch, heads, queries, keys] and so many key heads.
ScoresProblem full_problem(Dice& dice, const Shape& n, int64_t key_heads, const Shape& bias,
                           const Shape& mask, DType dtype = DType::float64, int64_t depth = 3) {
  std::vector<bool> seen(numel(mask));
  for (auto&& each : seen) each = !dice.one_in(4);
  std::vector<double> slopes(n[1]);
  for (double& slope : slopes) slope = (1 + dice.below(8)) / static_cast<double>(n[2] + n[3] + 1);
  return {
      {drawn_values(dice, {n[0], n[1], n[2], depth}, dtype),
       drawn_values(dice, {n[0], key_heads, n[3], depth}, dtype),
       drawn_values(dice, {n[0], key_heads, n[3], 2}, dtype), drawn_values(dice, bias, dtype, 5),
       drawn_values(dice, {n[1]}, dtype, 5), Tensor::from(seen, mask), Tensor::from(slopes),
       Tensor(), drawn_values(dice, {n[0], n[1], n[2], 2}, dtype)},
      {.softcap = 0.7}};
}

Shape drawn_broadcast(Dice& dice, Shape shape) {
  for (int64_t& extent : shape) extent = dice.one_in(3) ? 1 : extent;
  return dice.one_in(4) ? shape.slice(1 + dice.below(4), 4) : shape;
}

ScoresProblem drawn_problem(Dice& dice) {
  const int64_t key_heads = 1 + dice.below(3);
  Shape n = {1 + dice.below(3), key_heads * (1 + dice.below(2)), dice.below(10), dice.below(14)};
  if (dice.one_in(2)) n[3] = n[2];
  const Shape bias = drawn_broadcast(dice, n);
  ScoresProblem problem = full_problem(dice, n, key_heads, bias, drawn_broadcast(dice, n));
  for (const Slot slot : {kSinks, kMask, kSlopes}) {
    if (dice.one_in(2)) problem.tensors[slot] = Tensor();
  }
  if (dice.one_in(4)) problem.tensors[kBias] = Tensor();
  if (n[2] <= n[3] && dice.one_in(4)) {
    std::vector<int64_t> ids(n[0] * n[3]);
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int64_t>(i / 5);
    problem.tensors[kDocuments] = Tensor::from(ids, {n[0], n[3]});
  }
  AttentionOptions& options = problem.options;
  options.causal = dice.one_in(2);
  if (options.causal && dice.one_in(3)) options.window = 1 + dice.below(5);
  if (dice.one_in(4)) options.dropout = 0.3;
  if (dice.one_in(2)) options.softcap.reset();
  options.method = kAllMethods[dice.below(std::size(kAllMethods))];
  return problem;
}

/// q, k and v mostly lie as users have them, and the others anyhow.
Tensors in_drawn_layouts(Dice& dice, const ScoresProblem& problem, const DeviceMesh& mesh) {
  Placements usual;
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    usual.push_back(dice.pick<Placement>(
        {Shard(2), Shard(2), Shard(2, Split::zigzag()), Shard(1), Shard(0), Replicate()}));
  }
  return problem.placed(mesh, [&](int slot) {
    if (slot <= kV && !dice.one_in(4)) return usual;
    const Tensor& x = problem.tensors[slot];
    std::vector<ReduceOp> pending;
    if (is_floating(x.dtype())) pending.push_back(ReduceOp::sum);
    return DrawnLayout(dice, x.shape(), mesh.shape(), pending).placements();
  });
}

RANKS_TEST("changed scores give the naive result and both its gradients, on every layout") {
  on_ranks({1, 2, 3, 4, 6}, [](World& world) {
    for (int seed = 0; seed < seed_count(40); ++seed) {
      Dice dice(seed * 64 + world.size());
      const DeviceMesh mesh(world, draw_mesh_shape(dice, world.size()));
      const ScoresProblem problem = drawn_problem(dice);
      INFO("seed ", seed, " on ", to_string(mesh), ", ",
           std::string(to_string(problem.options.method)));
      REQUIRE_LT(error_of(problem, in_drawn_layouts(dice, problem, mesh), seed % 5 == 0), 1e-10);
    }
  });
}

TEST_CASE("without any key, a sink of -inf gives second gradients of zero") {
  simulate(1, [](World& world) {
    Dice dice(1);
    ScoresProblem problem = full_problem(dice, {1, 1, 2, 0}, 1, {1}, {1});
    problem.tensors[kSinks] = Tensor::full({1}, -INFINITY, DType::float64);
    CHECK_EQ(error_of(problem, problem.placed(DeviceMesh(world, {1})), true), 0);
  });
}

TEST_CASE("threads share the gradient of a bias over several tiles, however it broadcasts") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    const Shape n = {2, 2, 110, 300};
    for (const Shape& bias :
         {n, Shape{2, 110, 300}, Shape{2, 1, 110, 300}, Shape{300}, Shape{2, 1, 1}}) {
      Dice dice(1);
      // It is deep enough to be worth two threads for each batch row.
      const ScoresProblem problem = full_problem(dice, n, 2, bias, {110, 300}, DType::float32, 9);
      RankContext::current().threads = 2;
      INFO(to_string(bias));
      CHECK_LT(error_of(problem, problem.placed(mesh, [](int) { return Placements(1); })), 2e-5);
    }
  });
}

TEST_CASE("a bias may be strided, and of any floating dtype") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
      Dice dice(2);
      ScoresProblem problem = full_problem(dice, {1, 2, 37, 37}, 1, {37, 37}, {}, dtype);
      problem.tensors[kMask] = Tensor();
      problem.options.method = AttentionMethod::ring;
      Tensors x = problem.placed(mesh, [](int slot) {
        return Placements{slot <= kV ? Placement(Shard(2, Split::zigzag())) : Replicate()};
      });
      CHECK_LT(error_of(problem, x), dtype == DType::float32 ? 1e-5 : 0.03);
      Tensors wide = problem.placed(mesh.local());
      wide[kBias] = transpose(wide[kBias], 0, 1);
      const DTensor wanted = problem.naive(wide);
      wide[kBias] = transpose(to(transpose(wide[kBias], 0, 1), dtype), 0, 1);
      CHECK(allclose(problem.fused(wide), wanted, {1e-12, 1e-12}));
    }
  });
}

TEST_CASE("changed scores pass through a capture, recomputation and meshes without data") {
  simulate(4, [](World& world) {
    const DeviceMesh mesh(world, {2, 2});
    Dice dice(3);
    ScoresProblem problem = full_problem(dice, {2, 4, 7, 7}, 2, {4, 7, 7}, {2, 1, 1, 7});
    problem.tensors[kDocuments] = Tensor::zeros({2, 7}, DType::int64);
    const auto results = [&](const Tensors& x) { return results_of(problem.fused(x), x); };
    const Tensors whole = problem.placed(mesh.local());
    const Tensors wanted = results_of(problem.naive(whole), whole);
    const auto replay = graph::capture(results, whole);
    for (int i = 0; i < 4; ++i) {
      const Tensors x = in_drawn_layouts(dice, problem, mesh);
      CHECK_LT(largest_gap(replay(x), wanted), 1e-10);
      const DTensor y = recompute([&](const Tensors& in) { return problem.fused(in); }, x);
      CHECK_LT(largest_gap(results_of(y, x), wanted), 1e-10);
    }
    for (const DeviceMesh& other : {DeviceMesh(world, {4}, {.device = Device::meta}),
                                    DeviceMesh(world, {2}, {.ranks = {3, 1}})}) {
      for (const AttentionMethod method : kAllMethods) {
        problem.options.method = method;
        const Tensors x = problem.placed(other, [](int slot) {
          return Placements{slot <= kV ? Placement(Shard(2)) : Replicate()};
        });
        CHECK_EQ(results(x)[kBias].shape(), x[kBias].shape());
      }
    }
  });
}

TEST_CASE("a bias and sinks may lie on slices of the mesh of q") {
  simulate(4, [](World& world) {
    const DeviceMesh root(world, {{"cp", 2}, {"tp", 2}});
    Dice dice(4);
    const ScoresProblem problem = full_problem(dice, {1, 3, 5, 5}, 3, {3, 5, 5}, {5});
    Tensors x = problem.placed(root, [](int slot) {
      return slot <= kV ? Placements{Shard(2), Shard(1)} : Placements(2);
    });
    x[kBias] = distribute_tensor(problem.tensors[kBias], root["cp"], {Shard(1)}).requires_grad();
    x[kSinks] = distribute_tensor(problem.tensors[kSinks], root["tp"], {Shard(0)}).requires_grad();
    for (const bool twice : {false, true}) CHECK_LT(error_of(problem, x, twice), 1e-10);
  });
}

TEST_CASE("slopes, a cap and sinks cost no memory in the square of the length") {
  const auto peak = [](int64_t length, bool changes) {
    return simulate(2, [&](World& world) {
      const DeviceMesh mesh(world, {2});
      const DTensor x = randn({1, 2, length, 8}, mesh, {Shard(2)}).requires_grad();
      AttentionOptions options{.causal = true, .method = AttentionMethod::ring};
      if (changes) {
        options.alibi_slopes = ones({2}, mesh);
        options.softcap = 5;
        options.sinks = ones({2}, mesh).requires_grad();
      }
      backward(sum(attention(x, x, x, options)));
      return memory_stats().peak_bytes;
    })[1];
  };
  CHECK_LE(peak(512, true), 2 * peak(256, true));
  CHECK_LT(peak(512, true), peak(512, false) * 5 / 4);
}

TEST_CASE("a rank holds only its rows of a bias and of its gradient, once for all batch rows") {
  constexpr int64_t kLength = 256;
  constexpr int64_t kRowsBytes = 2 * kLength * kLength * 4 / 4;
  const auto step = [](World& world, AttentionMethod method) {
    const DeviceMesh mesh(world, {4});
    const Placements rows = {Shard(2, Split::zigzag())};
    const DTensor x = randn({3, 2, kLength, 1}, mesh, rows).requires_grad();
    const DTensor bias = randn({1, 2, kLength, kLength}, mesh, rows).requires_grad();
    const Trace trace;
    backward(sum(attention(x, x, x, {.causal = true, .method = method, .bias = bias})));
    return trace.received_bytes();
  };
  for (const AttentionMethod method :
       {AttentionMethod::automatic, AttentionMethod::ring, AttentionMethod::all_gather}) {
    simulate(4, [&](World& world) {
      CHECK_LT(step(world, method), kRowsBytes / 4);
      CHECK_LT(memory_stats().peak_bytes, kRowsBytes * 5 / 2);
    });
    const DryRunReport report = dry_run(4, [&](World& world) { step(world, method); });
    CHECK_GT(report.peak.total(), kRowsBytes * 2);
    CHECK_LT(report.peak.total(), kRowsBytes * 5 / 2);
  }
}

TEST_CASE("the automatic method counts a mask, and strict mode does not move a bias") {
  simulate(8, [](World& world) {
    const DeviceMesh mesh(world, {8}, {.device = Device::meta});
    const DTensor x = zeros({1, 8, 32768, 64}, mesh, {Shard(2)});
    const DTensor mask = ones({32768, 32768}, mesh, {Shard(0)}, {.dtype = DType::boolean});
    // Without the mask it is Ulysses, which would gather all its rows.
    const std::string choice = explain([&] { attention(x, x, x, {.causal = true, .mask = mask}); });
    CHECK_MESSAGE(choice.find("* ring") != std::string::npos, choice);
    const DTensor bias = zeros({32768, 32768}, mesh, {Shard(1)});
    const StrictMode strict;
    CHECK_ERROR(attention(x, x, x, {.method = AttentionMethod::ring, .bias = bias}), "attention");
  });
}

TEST_CASE("attention refuses bad changes of scores with the values and the remedy") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor x = ones({3, 2, 5, 4}, mesh, {Shard(2)});
    const auto with = [&](const AttentionOptions& options) { return attention(x, x, x, options); };
    const DTensor padding = ones({3, 5}, mesh);
    CHECK_ERROR(with({.bias = padding}), "bias [3, 5]", "[3, 2, 5, 5]", "[batch, 1, 1, keys]");
    CHECK_ERROR(with({.bias = ones({1, 1, 1, 5, 5}, mesh)}), "[1, 1, 1, 5, 5]");
    CHECK_ERROR(with({.bias = padding > 0}), "bool[3, 5]", "as mask");
    CHECK_ERROR(with({.mask = padding}), "float32[3, 5]", "as bias");
    CHECK_ERROR(with({.mask = padding > 0}), "mask [3, 5]", "[3, 2, 5, 5]");
    CHECK_ERROR(with({.alibi_slopes = ones({3}, mesh)}), "alibi_slopes is float32[3]", "[2]");
    CHECK_ERROR(with({.sinks = arange(2, mesh)}), "sinks is int64[2]", "floating");
    for (const double cap : {0.0, -1.0, 1e300, std::nan("")}) {
      CHECK_ERROR(with({.softcap = cap}), "softcap is", "leave it out");
    }
    CHECK_ERROR(backward(sum(with({.alibi_slopes = ones({2}, mesh).requires_grad()}))),
                "alibi_slopes has no gradient", "detach");
  });
}

}  // namespace
}  // namespace tessera::testing
