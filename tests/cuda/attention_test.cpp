#include "tessera/tensor/cuda/attention.h"

#include <cmath>
#include <numeric>

#include "tessera/tensor/cuda/tiled_attention.h"
#include "tessera/tessera.h"

#include "tests/cuda/support.h"
#include "tests/support/dice.h"

namespace tessera::testing {
namespace {

using namespace detail;
using Results = std::vector<Tensor>;

void check_close(const Results& found, const Results& wanted, double most) {
  for (size_t i = 0; i < wanted.size(); ++i) {
    INFO("result ", i);
    CHECK_LE(deviation(found[i], wanted[i]), most);
  }
}

/// Some queries against two blocks of keys, with everything about the mask drawn.
class DrawnAttention {
 public:
  explicit DrawnAttention(int seed)
      : dice_(seed),
        dtype(
            dice_.pick<DType>({DType::float32, DType::float64, DType::bfloat16, DType::float16})) {
    const bool wide = seed == 0;
    const int64_t keys = wide ? 1300 : 5 + dice_.below(40);
    for (int64_t i = 0; i < keys; ++i) {
      if (i == keys - 1 || (!wide && !dice_.one_in(3) && (i < 4 || i > 15))) queries_.push_back(i);
      blocks_[i == 0 || (i > 1 && dice_.one_in(2)) ? 0 : 1].push_back(i);
    }
    for (int64_t i = 0; i < 2 * keys; ++i) {
      documents_.push_back(i % keys == 0 || dice_.one_in(12) ? i % keys : documents_.back());
      visible_.push_back(dice_.one_in(4) || i < 9 ? 0 : 1);
    }
    mask_ = {dice_.one_in(2), dice_.one_in(2) ? 0 : 1 + dice_.below(9), keys};
    if (dice_.one_in(2) && !wide) mask_.documents = documents_;
    if (dice_.one_in(2)) mask_.visible = visible_;
    if (wide) mask_.causal = false;
    heads_.resize(dice_.pick<size_t>({2, 6}));
    std::iota(heads_.begin(), heads_.end(), 1);
    if (dice_.one_in(3)) dropout_ = {0.25, {5, 2}, 8, keys, batch_, heads_};
    if (!wide && !dice_.one_in(4))
      tiling_ = {.queries = 1 + dice_.below(8),
                 .scores = 8 + dice_.below(200),
                 .keys = 1 + dice_.below(12)};
    if (seed % 2 == 0) return;
    softcap_ = dice_.one_in(2) ? 0 : 1.5;
    bias_shape_ = {2, std::ssize(heads_), std::ssize(queries_), keys};
    for (int64_t& extent : bias_shape_) extent = dice_.one_in(2) ? 1 : extent;
  }

  /// The CPU takes the compute type, and its own tiles.
  Results run(Device on) const {
    const DType wide = compute_type(dtype);
    const auto operand = [&](int64_t heads, int64_t rows, int64_t depth, uint64_t seed) {
      return noise({2, rows, heads, depth}, dtype, seed)
          .to(on)
          .to(on == Device::cpu ? wide : dtype)
          .transpose(1, 2);
    };
    const auto zeros = [&](const Shape& shape) { return Tensor::full(shape, 0, wide, on); };
    const Tensor q = operand(std::ssize(heads_), std::ssize(queries_), 4, 1);
    const Tensor grad = operand(std::ssize(heads_), std::ssize(queries_), 3, 2);
    Results r = {zeros(grad.shape()), Tensor::full(q.shape().slice(0, 3), -INFINITY, wide, on),
                 zeros(q.shape())};
    AttentionMask mask = mask_;
    if (!mask.documents.empty()) mask.gpu_documents = Tensor::from(documents_, {2, -1}).to(on);
    if (!mask.visible.empty())
      mask.gpu_visible = Tensor::from(visible_, {2, -1}).to(DType::boolean).to(on);
    ScoreChanges changes;
    if (!bias_shape_.empty()) {
      changes = {.softcap = softcap_,
                 .bias = noise(bias_shape_, dtype, 5).to(on),
                 .slopes = iota({std::ssize(heads_)}, wide).to(on),
                 .mask = noise({q.size(1), q.size(2), mask.keys, 1}, dtype, 6)
                             .permute({3, 0, 1, 2})
                             .to(DType::int32)
                             .to(DType::boolean)
                             .to(on)};
    }
    std::vector<AttentionProblem> problems;
    for (const std::vector<int64_t>& keys : blocks_) {
      const AttentionProblem& p = problems.emplace_back(AttentionProblem{
          q, operand(2, std::ssize(keys), 4, 3), operand(2, std::ssize(keys), 3, 4), queries_, keys,
          0.5, mask, dropout_, false, changes});
      on == Device::cpu ? cpu_kernels().fused().attention(p, r[0], r[1])
                        : detail::cuda::attend_in_tiles(p, tiling_, r[0], r[1]);
    }
    const Tensor grad_bias = changes.any() ? r.emplace_back(zeros(bias_shape_)) : Tensor();
    for (AttentionProblem& p : problems) {
      p.changes.grad_bias = grad_bias;
      const Tensor of_k = r.emplace_back(zeros(p.k.shape()));
      const Tensor of_v = r.emplace_back(zeros(p.v.shape()));
      on == Device::cpu
          ? cpu_kernels().fused().attention_backward(p, r[0], r[1], grad, r[2], of_k, of_v)
          : detail::cuda::attend_in_tiles_backward(p, tiling_, r[0], r[1], grad, r[2], of_k, of_v);
    }
    return r;
  }

 private:
  Dice dice_;
  std::vector<int64_t> queries_;
  std::vector<int64_t> blocks_[2];
  std::vector<int64_t> documents_;
  std::vector<uint8_t> visible_;
  std::vector<int64_t> batch_ = {0, 2};
  std::vector<int64_t> heads_;
  AttentionMask mask_;
  AttentionDropout dropout_;
  double softcap_ = 0;
  /// Empty if the scores are not changed.
  Shape bias_shape_;
  detail::cuda::AttentionTiling tiling_;

 public:
  const DType dtype;
};

TEST_CASE("the GPU's tiles equal the CPU's attention with any mask, bias and tiling") {
  for (int seed = 0; seed < seed_count(60); ++seed) {
    INFO("seed ", seed);
    const DrawnAttention attention(seed);
    check_close(attention.run(Device::cuda), attention.run(Device::cpu),
                8 * tolerance(attention.dtype));
  }
}

TEST_CASE("attention on the GPU skips masked tiles, and no tile grows with the length") {
  constexpr int64_t kLength = 1 << 17;
  std::vector<int64_t> positions(kLength);
  std::iota(positions.begin(), positions.end(), 0);
  const Tensor x = Tensor::empty({2, 8, kLength, 64}, DType::bfloat16, Device::meta);
  const auto share_computed = [&](const AttentionMask& mask) {
    const detail::cuda::AttentionTiling tiling;
    int64_t total = 0;
    int64_t largest = 0;
    for (const auto& tile :
         detail::cuda::tiles_of({x, x, x, positions, positions, 1, mask, {}}, tiling)) {
      const int64_t scores = tile.pairs.size() * tile.queries.size() * tile.keys.size();
      largest = std::max(largest, scores);
      total += scores;
    }
    CHECK_LE(largest, tiling.scores);
    return static_cast<double>(total) / (16.0 * kLength * kLength);
  };
  CHECK_EQ(share_computed({false, 0, kLength}), 1);
  CHECK_LT(share_computed({true, 0, kLength}), 0.51);
  CHECK_LT(share_computed({true, 1024, kLength}), 0.02);
}

struct Case {
  /// The batch, heads, key heads, queries, keys, depth and value depth.
  Shape sizes;
  AttentionOptions options = {};
  DType dtype = DType::bfloat16;
  /// The length of a document, and how many keys are padding at the start of the first row.
  int64_t document = 0;
  int64_t padding = 0;
  Placement cut = Replicate();
  /// If it has dims, there is a bias of this shape, and a mask and slopes; with a cap, sinks too.
  Shape bias = {};
};

/// The result and the gradients. On the CPU the same halves are widened first.
Results attend(World& world, Device device, const Case& c) {
  const DeviceMesh mesh(world, {world.size()}, {.device = device});
  const Shape& n = c.sizes;
  const auto placed = [&](const Tensor& x, const Placement& placement = Replicate()) {
    return distribute_tensor(x, mesh, {placement}, {.from_own_copy = true});
  };
  const auto operand = [&](int64_t heads, int64_t length, int64_t depth, uint64_t seed) {
    const Tensor x = noise({n[0], heads, length, depth}, c.dtype, seed);
    return placed(device == Device::cpu ? x.to(DType::float32) : x, c.cut);
  };
  std::vector<DTensor> leaves = {operand(n[1], n[3], n[5], 1).requires_grad(),
                                 operand(n[2], n[4], n[5], 2).requires_grad(),
                                 operand(n[2], n[4], n[6], 3).requires_grad()};
  AttentionOptions options = c.options;
  const DTensor places = placed(iota({n[0], n[4]}, DType::int32));
  // The ids neither ascend nor are new for each document.
  if (c.document > 0) options.documents = remainder(floor_divide(places, c.document) * 2, 5) - 1;
  if (c.padding > 0)
    options.key_mask = logical_and(places >= c.padding, remainder(places, 131) != 7);
  if (!c.bias.empty()) {
    const auto leaf = [&](const Shape& shape, uint64_t seed) {
      const Tensor x = noise(shape, c.dtype, seed);
      return leaves.emplace_back(
          placed(device == Device::cpu ? x.to(DType::float32) : x).requires_grad());
    };
    const DTensor bias = leaf(c.bias, 5);
    const DTensor number = placed(iota({n[3], n[4]}, DType::int32));
    options.bias = where(bias > -1, bias, -INFINITY);
    // The first query sees nothing.
    options.mask = logical_and(number >= n[4], remainder(number, 7) != 0);
    options.alibi_slopes = placed(iota({n[1]})) / 64;
    if (c.options.softcap) options.sinks = leaf({n[1]}, 6);
  }
  manual_seed(3);
  const DTensor y = attention(leaves[0], leaves[1], leaves[2], options);
  backward(sum(y * operand(n[1], n[3], n[6], 4)));
  Results results = {y.full_tensor().local()};
  for (const DTensor& x : leaves) results.push_back(x.grad().full_tensor().local());
  for (Tensor& x : results) x = x.to(Device::cpu).to(DType::float32);
  return results;
}

void check_case(World& world, const Case& c, bool fused = true) {
  INFO(to_string(c.sizes), " of ", to_string(c.dtype), " by ", to_string(c.options.method));
  detail::cuda::attention_calls() = {};
  check_close(attend(world, Device::cuda, c), attend(world, Device::cpu, c),
              4 * tolerance(c.dtype));
  const auto [fused_calls, tiled_calls] = detail::cuda::attention_calls();
  CHECK_EQ(fused ? tiled_calls : fused_calls, 0);
  if (world.rank() == 0) CHECK_GE(fused ? fused_calls : tiled_calls, 2);
}

TEST_CASE("fused attention equals the CPU's with every mask, at odd lengths and every depth") {
  constexpr DType kHalf = DType::float16;
  const Case cases[] = {
      {{1, 1, 1, 1, 1, 1, 1}},
      {{2, 2, 2, 67, 131, 64, 64}, {}, kHalf},
      {{1, 6, 2, 77, 77, 5, 3}, {.causal = true, .scale = -0.7}},
      {{1, 1, 1, 150, 70, 16, 16}, {.causal = true}, kHalf},
      {{1, 1, 1, 333, 333, 8, 8}, {.causal = true, .window = 150}, kHalf},
      {{1, 1, 1, 40, 40, 8, 8}, {.causal = true, .window = INT64_MAX}, kHalf},
      {{2, 1, 1, 400, 400, 8, 8}, {}, kHalf, 190},
      {{2, 2, 1, 90, 230, 8, 24}, {.causal = true}, kHalf, 23, 160},
      {{1, 4, 2, 200, 260, 32, 32}, {.causal = true, .window = 170}, DType::bfloat16, 220, 30},
      {{2, 1, 1, 20, 200, 8, 8}, {}, DType::bfloat16, 0, 200},
      {{2, 3, 1, 45, 99, 8, 8}, {.causal = true, .dropout = 0.3}, kHalf},
      {{1, 1, 1, 9, 9, 8, 8}, {.dropout = 1}},
      {{1, 2, 1, 70, 101, 128, 80}, {.causal = true, .dropout = 0.1}, kHalf, 60},
      {{1, 1, 1, 67, 70, 136, 256}, {.causal = true}, DType::bfloat16, 0, 3},
      // Decoding shares the keys out, and with many tiles a lane judges more than one.
      {{1, 4, 1, 1, 700, 64, 64}, {.causal = true}, kHalf, 0, 250},
      {{1, 2, 1, 2, 2300, 8, 8}, {.causal = true, .window = 210}, kHalf}};
  simulate(1, [&](World& world) {
    for (const Case& c : cases) check_case(world, c);
  });
}

TEST_CASE("fused attention equals the CPU's wherever a window's edges cut the tiles") {
  for (int seed = 0; seed < seed_count(24); ++seed) {
    Dice dice(seed);
    const int64_t group = dice.pick<int64_t>({1, 2, 3, 7, 8});
    const int64_t keys = 1 + dice.below(400);
    const int64_t queries = 1 + dice.below(std::min(keys, 400 / group));
    const int64_t depth = dice.pick<int64_t>({8, 8, 72, 136});
    Case c{{1, group, 1, queries, keys, depth, 8}, {.causal = !dice.one_in(5)}, DType::float16};
    if (c.options.causal && dice.one_in(2)) c.options.window = 1 + dice.below(keys);
    if (dice.one_in(3)) c.document = 1 + dice.below(keys);
    INFO("seed ", seed);
    simulate(1, [&](World& world) { check_case(world, c); });
  }
}

RANKS_TEST("fused attention equals the CPU's by every method, on zigzags and empty shards") {
  using enum AttentionMethod;
  const Placement zigzag = Shard(2, Split::zigzag());
  on_ranks({3}, [&](World& world) {
    for (const AttentionMethod method : {ring, all_gather, ulysses, gather_queries}) {
      check_case(world, {{1, 2, 1, 43, 43, 8, 8},
                         {.causal = true, .dropout = 0.2, .method = method},
                         DType::float16,
                         17,
                         2,
                         zigzag});
      check_case(world, {{2, 2, 1, 11, 19, 8, 8},
                         {.causal = true, .method = method, .softcap = 2},
                         DType::float16,
                         0,
                         0,
                         zigzag,
                         {2, 11, 19}});
      check_case(world,
                 {{1, 2, 2, 2, 2, 8, 8}, {.method = method}, DType::bfloat16, 0, 0, Shard(2)});
    }
    check_case(world, {{1, 1, 1, 430, 430, 8, 8},
                       {.causal = true, .method = ring},
                       DType::float16,
                       300,
                       0,
                       zigzag});
  });
}

TEST_CASE("fused attention equals the CPU's with changed scores, at every depth") {
  const auto with_bias = [](Case c, const Shape& bias) { return c.bias = bias, c; };
  constexpr DType kHalf = DType::float16;
  simulate(1, [&](World& world) {
    for (const Case& c :
         {with_bias({{2, 4, 2, 35, 70, 8, 8}, {.dropout = 0.2}, kHalf, 30}, {4, 35, 70}),
          with_bias({{2, 1, 1, 67, 67, 72, 8}, {.causal = true, .softcap = 2}, kHalf},
                    {2, 1, 67, 67}),
          with_bias({{1, 2, 1, 9, 37, 8, 136}, {.softcap = 2}}, {2, 9, 37}),
          with_bias({{1, 2, 1, 2, 450, 8, 8}, {.causal = true, .softcap = 30}}, {2, 2, 450}),
          Case{{1, 2, 2, 20, 20, 8, 8}, {.softcap = 0.5}}}) {
      check_case(world, c);
    }
    // Heads that share a bias take its gradient to the tiles.
    const Case shared = with_bias({{2, 4, 2, 9, 11, 8, 8}, {.softcap = 2}, kHalf}, {9, 11});
    detail::cuda::attention_calls() = {};
    check_close(attend(world, Device::cuda, shared), attend(world, Device::cpu, shared),
                4 * tolerance(kHalf));
    CHECK_EQ(detail::cuda::attention_calls().fused, 1);
    CHECK_EQ(detail::cuda::attention_calls().tiled, 1);
  });
}

RANKS_TEST("the ring of neighbours equals the CPU's ring where only some keys travel") {
  on_ranks({2, 4}, [&](World& world) {
    for (const Placement& cut : Placements{Shard(2), Shard(2, Split::zigzag())}) {
      for (const int64_t window : {1, 4, 12, 40}) {
        check_case(world,
                   {{1, 2, 1, 29, 37, 4, 3},
                    {.causal = true, .window = window, .method = AttentionMethod::ring},
                    DType::float32,
                    0,
                    0,
                    cut},
                   false);
      }
    }
  });
}

TEST_CASE("halves go to the tiles if they are too deep, or if a setting says so") {
  simulate(1, [](World& world) {
    check_case(world, {{1, 2, 1, 5, 7, 264, 8}, {.causal = true}}, false);
  });
  const Setting tiles("TESSERA_FUSED_ATTENTION", "0");
  simulate(1, [](World& world) {
    check_case(world, {{2, 4, 2, 9, 11, 8, 8}, {.causal = true}, DType::bfloat16, 4, 3}, false);
  });
}

TEST_CASE("with huge scores, each query of fused attention still gives its gradient to one value") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1}, {.device = Device::cuda});
    const auto operand = [&](uint64_t seed) {
      return distribute_tensor(noise({1, 1, 20, 128}, DType::bfloat16, seed), mesh, {Replicate()});
    };
    const DTensor v = operand(3).requires_grad();
    backward(sum(attention(operand(1) * 30000, operand(2) * 30000, v)));
    CHECK_EQ(sum(to(v.grad(), DType::float32)).item<double>(), 20 * 128);
  });
}

TEST_CASE("attention on cuda sees a mask that has changed in place") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1}, {.device = Device::cuda});
    const DTensor x = randn({1, 1, 64, 8}, mesh, {}, {.dtype = DType::bfloat16});
    DTensor visible = ones({1, 64}, mesh, {}, {.dtype = DType::boolean});
    CHECK_GT(amax(abs(attention(x, x, x, {.key_mask = visible}))).item<double>(), 0);
    mul_(visible, false);
    CHECK_EQ(amax(abs(attention(x, x, x, {.key_mask = visible}))).item<double>(), 0);
  });
}

}  // namespace
}  // namespace tessera::testing
