#include <cmath>

#include "tessera/tessera.h"

#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using enum AttentionMethod;
const std::vector<AttentionMethod> kMethods = {automatic,       ring,          all_gather, ulysses,
                                               ulysses_in_ring, gather_queries};

struct Case {
  int64_t batch = 1;
  int64_t key_heads = 1;
  int64_t group = 1;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t depth = 4;
  int64_t value_depth = 4;
  AttentionOptions options = {};
  /// [batch, keys], or empty.
  std::vector<int64_t> documents = {};
  std::vector<bool> visible = {};

  std::vector<Shape> shapes() const {
    return {{batch, key_heads * group, queries, depth},
            {batch, key_heads, keys, depth},
            {batch, key_heads, keys, value_depth}};
  }

  /// The mask from its definition, one pair at a time.
  Tensor mask() const {
    std::vector<bool> sees;
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t position = keys - queries; position < keys; ++position) {
        for (int64_t key = 0; key < keys; ++key) {
          sees.push_back(
              (!options.causal || key <= position) &&
              (!options.window || key > position - *options.window) &&
              (documents.empty() || documents[b * keys + key] == documents[b * keys + position]) &&
              (visible.empty() || visible[b * keys + key]));
        }
      }
    }
    return Tensor::from(sees, {batch, 1, queries, keys});
  }
};

Case draw_case(Dice& dice, int longest) {
  Case c{.batch = 1 + dice.below(2),
         .key_heads = 1 + dice.below(3),
         .group = 1 + dice.below(3),
         .queries = dice.below(longest),
         .depth = 1 + dice.below(5),
         .value_depth = 1 + dice.below(5)};
  c.keys = dice.one_in(2) ? c.queries : dice.below(longest);
  c.options = {.causal = !dice.one_in(4),
               .dropout = dice.one_in(4) ? 0.3 : 0,
               .method = dice.pick(kMethods)};
  if (c.options.causal && dice.one_in(3)) c.options.window = 1 + dice.below(longest / 2);
  if (dice.one_in(3)) c.options.scale = 0.7;
  const bool packed = c.queries <= c.keys && dice.one_in(2);
  const bool padded = dice.one_in(3);
  // Ids come back, so a document need not be in one piece.
  for (int64_t i = 0, id = 0, hidden = 0; i < c.batch * c.keys; ++i) {
    if (dice.one_in(longest / 4)) id = dice.below(4) - 1;
    if (dice.one_in(longest / 4)) hidden = 1 - hidden;
    if (packed) c.documents.push_back(id);
    if (padded) c.visible.push_back(hidden == 0);
  }
  return c;
}

DTensor place(const Tensor& whole, const DeviceMesh& mesh, const Placements& placements = {}) {
  return distribute_tensor(whole, mesh, placements.empty() ? Placements(mesh.ndim()) : placements,
                           {.from_own_copy = true});
}

/// With the whole score matrix, from plain ops.
DTensor naive(const Case& c, const std::vector<DTensor>& x) {
  const DTensor mask = place(c.mask(), x[0].mesh());
  const DTensor scores = matmul(x[0], transpose(repeat_interleave(x[1], c.group, 1), 2, 3)) *
                         c.options.scale.value_or(1 / std::sqrt(static_cast<double>(c.depth)));
  const DTensor weights = where(mask, softmax(where(mask, scores, -1e30), -1), 0);
  return matmul(dropout(weights, c.options.dropout), repeat_interleave(x[2], c.group, 1));
}

/// The result and the three gradients.
std::vector<Tensor> with_gradients(const DTensor& y, const std::vector<DTensor>& x,
                                   const Tensor& weights) {
  backward(sum(y * place(weights, y.mesh())));
  std::vector<Tensor> all = {y.full_tensor().local()};
  for (const DTensor& operand : x) all.push_back(operand.grad().full_tensor().local());
  return all;
}

/// The largest error against the naive result in float64.
double error_of(const Case& c, const DeviceMesh& mesh, const std::vector<Placements>& placements,
                DType dtype = DType::float64) {
  const DeviceMesh own = mesh.local();
  manual_seed(1);
  std::vector<DTensor> whole;
  std::vector<DTensor> sharded;
  for (const Shape& shape : c.shapes()) {
    const Tensor values = randn(shape, own, {}, {.dtype = dtype}).local();
    sharded.push_back(place(values, mesh, placements[whole.size()]).requires_grad());
    whole.push_back(place(values.to(DType::float64), own).requires_grad());
  }
  const Tensor weights =
      randn({c.batch, c.key_heads * c.group, c.queries, c.value_depth}, own, {}, {.dtype = dtype})
          .local();
  AttentionOptions options = c.options;
  const Placements rows = placements.size() > 3 ? placements[3] : Placements();
  if (!c.documents.empty()) {
    options.documents = place(Tensor::from(c.documents, {c.batch, c.keys}), mesh, rows);
  }
  if (!c.visible.empty()) {
    options.key_mask = place(Tensor::from(c.visible, {c.batch, c.keys}), mesh, rows);
  }

  manual_seed(2);
  const std::vector<Tensor> got =
      with_gradients(attention(sharded[0], sharded[1], sharded[2], options), sharded, weights);
  manual_seed(2);
  const std::vector<Tensor> wanted = with_gradients(naive(c, whole), whole, weights);
  double largest = 0;
  for (size_t i = 0; i < got.size(); ++i) largest = std::max(largest, distance(got[i], wanted[i]));
  return largest;
}

/// Mostly the layouts that users have, with the sequence cut, and sometimes any at all.
std::vector<Placements> draw_placements(Dice& dice, const Case& c, const Shape& mesh) {
  Placements usual;
  for (int dim = 0; dim < mesh.size(); ++dim) {
    usual.push_back(
        dice.pick<Placement>({Shard(2), Shard(2, Split::zigzag()), Shard(2, Split::zigzag()),
                              Shard(1), Shard(0), Replicate()}));
  }
  std::vector<Placements> all;
  for (const Shape& shape : c.shapes()) {
    all.push_back(dice.one_in(4) ? DrawnLayout(dice, shape, mesh, {ReduceOp::sum}).placements()
                                 : usual);
  }
  all.push_back(DrawnLayout(dice, {c.batch, c.keys}, mesh).placements());
  return all;
}

void check_drawn_cases(World& world, int count, int longest) {
  for (int seed = 0; seed < seed_count(count); ++seed) {
    Dice dice(seed * 64 + world.size());
    const DeviceMesh mesh(world, draw_mesh_shape(dice, world.size()));
    const Case c = draw_case(dice, longest);
    const std::vector<Placements> placements = draw_placements(dice, c, mesh.shape());
    INFO("seed ", seed, ", ", std::string(to_string(c.options.method)), ", q as ",
         to_string(placements[0]), ", k as ", to_string(placements[1]));
    REQUIRE(error_of(c, mesh, placements) < 1e-10);
  }
}

RANKS_TEST("attention equals the naive one for every method, mask and layout, with gradients") {
  on_ranks({1, 2, 3, 4, 6, 8}, [](World& world) { check_drawn_cases(world, 100, 16); });
}

RANKS_TEST("attention is right over several tiles of queries and keys") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const std::vector<Placements> zigzag(3, {Shard(2, Split::zigzag())});
    Case c{.group = 2,
           .queries = 1100,
           .keys = 1190,
           .depth = 40,
           .value_depth = 24,
           .options = {.causal = true, .method = ring}};
    CHECK(error_of(c, mesh, zigzag, DType::float32) < 2e-5);
    c.options.window = 600;
    c.options.dropout = 0.2;
    for (int64_t key = 0; key < c.keys; ++key) {
      c.documents.push_back(key < 700 ? 5 : key / 100);
      c.visible.push_back(key > 90 && key % 7 != 0);
    }
    CHECK(error_of(c, mesh, zigzag, DType::float32) < 2e-5);
  });
}

TEST_CASE("the error in bfloat16 does not grow with the ring") {
  const auto error_on = [](int ranks) {
    return simulate(ranks, [](World& world) {
      const Case c{.queries = 128,
                   .keys = 128,
                   .depth = 8,
                   .value_depth = 8,
                   .options = {.causal = true, .method = ring}};
      return error_of(c, DeviceMesh(world, {-1}), std::vector<Placements>(3, {Shard(2)}),
                      DType::bfloat16);
    })[0];
  };
  const double alone = error_on(1);
  CHECK(alone < 0.02);
  CHECK(error_on(32) < 1.05 * alone);
}

TEST_CASE("NaN in a key reaches the queries that see it") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor q = ones({1, 1, 4, 1}, mesh, {Shard(2)});
    const DTensor k = place(Tensor::from<float>({0, 0, NAN, 0}, {1, 1, 4, 1}), mesh, {Shard(2)});
    for (const AttentionMethod method : kMethods) {
      CHECK(isnan(attention(q, k, q, {.causal = true, .method = method})).to_vector<int>() ==
            std::vector{0, 0, 1, 1});
    }
  });
}

TEST_CASE("attention runs on meta, outside its mesh and on slices of one root") {
  simulate(4, [](World& world) {
    const Placements cut = {Shard(2, Split::zigzag())};
    for (const DeviceMesh& mesh : {DeviceMesh(world, {4}, {.device = Device::meta}),
                                   DeviceMesh(world, {2}, {.ranks = {3, 1}})}) {
      for (const AttentionMethod method : kMethods) {
        const DTensor x = randn({1, 2, 9, 4}, mesh, cut).requires_grad();
        const DTensor ids = zeros({1, 9}, mesh, {Shard(1)}, {.dtype = DType::int64});
        backward(sum(attention(
            x, x, x, {.causal = true, .documents = ids, .dropout = 0.1, .method = method})));
        CHECK(x.grad().layout() == x.layout());
      }
    }
    const DeviceMesh root(world, {{"cp", 2}, {"tp", 2}});
    const DTensor q = ones({1, 2, 5, 3}, root["tp"], {Shard(1)});
    const DTensor k = ones({1, 2, 5, 3}, root["cp"], {Shard(2)});
    CHECK(allclose(attention(q, k, k), ones({1, 2, 5, 3}, root)));
  });
}

TEST_CASE("attention refuses bad input with the values") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const auto x = [&](const Shape& shape) { return ones(shape, mesh, {Shard(2)}); };
    const DTensor ok = x({1, 2, 5, 4});
    CHECK_ERROR(attention(x({1, 7, 5, 4}), x({1, 3, 5, 4}), x({1, 3, 5, 4})), "attention",
                "7 query heads", "3 key heads");
    CHECK_ERROR(attention(ok, x({1, 2, 5, 11}), ok), "[1, 2, 5, 11]");
    CHECK_ERROR(attention(ok, ok, x({1, 2, 13, 4})), "[1, 2, 13, 4]");
    CHECK_ERROR(attention(ok, ok, x({2, 5, 4})), "[2, 5, 4]");
    CHECK_ERROR(attention(ok, ok, to(ok, DType::float64)), "float64");
    CHECK_ERROR(attention(ok, ok, ok, {.causal = true, .window = 0}), "window is 0");
    CHECK_ERROR(attention(ok, ok, ok, {.window = 3}), "3 without causal");
    CHECK_ERROR(attention(ok, ok, ok, {.dropout = 1.5}), "1.5");
    CHECK_ERROR(attention(ok, ok, ok, {.documents = ones({1, 5}, mesh)}), "float32[1, 5]");
    CHECK_ERROR(attention(ok, ok, ok, {.key_mask = full({1, 4}, true, mesh)}), "bool[1, 4]",
                "bool[1, 5]");
    CHECK_ERROR(attention(x({1, 2, 6, 4}), ok, ok, {.documents = full({1, 5}, 0, mesh)}),
                "6 queries on 5 keys");
    CHECK_ERROR(parse_attention_method("rings"), "rings", "ulysses");
  });
}

}  // namespace
}  // namespace tessera::testing
