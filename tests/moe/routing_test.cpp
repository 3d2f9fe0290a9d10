#include "tests/moe/support.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

constexpr int64_t kTokenWidth = 4;

struct RoutedCase {
  Shape tokens;
  int64_t experts;
  /// Of each pick, by its number.
  int64_t (*expert_of)(int64_t);
};

const RoutedCase kRoutedCases[] = {
    {{3, 5}, 5, [](int64_t pick) { return (pick * pick + pick / 3) % 6 - 1; }},
    {{4, 2}, 3, [](int64_t) { return int64_t{2}; }},
    {{1, 3}, 2, [](int64_t pick) { return pick % 2; }},
    {{2, 2}, 1, [](int64_t) { return int64_t{-1}; }},
    {{0, 3}, 4, [](int64_t) { return int64_t{0}; }},
};

struct RoutedPlacements {
  Shape mesh;
  const char* tokens;
  const char* gate_up;
  const char* down;
};

const RoutedPlacements kRoutedPlacements[] = {
    {{3}, "S0", "S0", "S0"},
    {{3}, "R", "S0", "S0"},
    {{3}, "Z1", "Z0", "R"},
    {{3}, "S2", "S1", "S2"},
    {{6}, "S0", "S0", "S0"},
    {{2, 3}, "S0,S0", "R,S0", "R,S0"},
    {{2, 3}, "S1,S0", "S0,S0", "S0,S0"},
    {{2, 3}, "S0,R", "S0,S0", "S0,S0"},
    {{2, 3}, "S0,S1", "S0,S1", "S0,S2"},
};

/// The tokens, the weights of their two picks, and those of the experts.
struct RoutedInputs {
  RoutedInputs(const RoutedCase& test, const DeviceMesh& mesh, const RoutedPlacements* placed) {
    const auto as = [&](const char* RoutedPlacements::*member) {
      return placed ? parse_placements(placed->*member) : Placements(mesh.ndim());
    };
    const Shape picks = {test.tokens[0], test.tokens[1], 2};
    std::vector<int64_t> choices(numel(picks));
    for (int64_t i = 0; i < std::ssize(choices); ++i) choices[i] = test.expert_of(i);
    chosen = distribute_tensor(Tensor::from(choices, picks), mesh, as(&RoutedPlacements::tokens));
    leaves = {
        seeded_leaf({picks[0], picks[1], kTokenWidth}, 1, mesh, as(&RoutedPlacements::tokens)),
        seeded_leaf(picks, 2, mesh),
        seeded_leaf({test.experts, 4, kTokenWidth}, 3, mesh, as(&RoutedPlacements::gate_up)),
        seeded_leaf({test.experts, kTokenWidth, 2}, 4, mesh, as(&RoutedPlacements::down))};
  }

  DTensor dense() const {
    return dense_experts(leaves[0], dense_factors(chosen, leaves[1], leaves[3].size(0)), leaves[2],
                         leaves[3]);
  }
  DTensor fused() const {
    return moe::swiglu_experts(leaves[0], chosen, leaves[1], leaves[2], leaves[3]);
  }
  DTensor by_hand() const {
    const moe::Routing routing(chosen, leaves[2]);
    const DTensor rows = dispatch(leaves[0], routing);
    const DTensor gate_up = routing.local_experts(leaves[2]);
    const DTensor down = routing.local_experts(leaves[3]);
    if (rows.size(0) == 0) return combine(rows.detach(), routing, leaves[1]);
    const Tensors halves =
        chunk(grouped_matmul(rows, transpose(gate_up, 1, 2), routing.sizes()), 2, 1);
    return combine(
        grouped_matmul(swiglu(halves[0], halves[1]), transpose(down, 1, 2), routing.sizes()),
        routing, leaves[1]);
  }

  /// The gradients of the size of the gradients of `y`.
  std::vector<Tensor> second_order(const DTensor& y) const {
    DTensor size = sum(y);
    for (const DTensor& g : grad(sum(sin(y)), leaves, {.create_graph = true}))
      size = size + sum(g * g);
    return with_gradients(size / 1000, leaves);
  }

  DTensor chosen;
  Tensors leaves;
};

RANKS_TEST("routed experts have the values and gradients of dense ones, on any placements") {
  on_ranks({3, 6}, [](World& world) {
    for (const RoutedCase& test : kRoutedCases) {
      const RoutedInputs alone(test, DeviceMesh(world, {-1}).local(), nullptr);
      const std::vector<Tensor> wanted = with_gradients(alone.dense(), alone.leaves);
      for (const RoutedPlacements& placed : kRoutedPlacements) {
        if (numel(placed.mesh) != world.size()) continue;
        INFO(test.experts, " experts, ", std::string(placed.tokens), " ", std::string(placed.down));
        const RoutedInputs in(test, {world, placed.mesh}, &placed);
        check_close(with_gradients(in.fused(), in.leaves), wanted);
        check_close(with_gradients(in.by_hand(), in.leaves), wanted);
      }
    }
  });
}

RANKS_TEST("routed experts have second gradients, also where a rank has no rows") {
  on_ranks({3}, [](World& world) {
    for (const RoutedCase& test : {kRoutedCases[0], kRoutedCases[1]}) {
      const RoutedInputs alone(test, DeviceMesh(world, {-1}).local(), nullptr);
      const std::vector<Tensor> wanted = alone.second_order(alone.dense());
      const RoutedInputs in(test, {world, {3}}, &kRoutedPlacements[0]);
      check_close(in.second_order(in.fused()), wanted, 1e-7);
      check_close(in.second_order(in.by_hand()), wanted, 1e-7);
    }
  });
}

RANKS_TEST("a token travels once to each rank that needs it, with its picks, after one count") {
  on_ranks({2, 4}, [](World& world) {
    const int64_t ranks = world.size();
    const DeviceMesh mesh(world, {-1});
    constexpr int64_t kOwnTokens = 50;
    constexpr int64_t kPicks = 3;
    constexpr int64_t kWide = 64;
    manual_seed(5);
    const DTensor chosen =
        topk(rand({kOwnTokens * ranks, 2 * ranks}, mesh, {Shard(0)}), kPicks).indices;
    const std::vector<int64_t> picks = chosen.to_vector<int64_t>();
    int64_t arriving = 0;
    for (int64_t token = 0; token < kOwnTokens * ranks; ++token) {
      const auto is_here = [&](int64_t expert) { return expert / 2 == world.rank(); };
      const std::span own(&picks[token * kPicks], kPicks);
      arriving += token / kOwnTokens != world.rank() && std::ranges::any_of(own, is_here) ? 1 : 0;
    }
    const int64_t counts = 8 * (ranks - 1);
    const DTensor x = randn({kOwnTokens * ranks, kWide}, mesh, {Shard(0)});
    const DTensor down = randn({2 * ranks, kWide, 1}, mesh, {Shard(0)});
    {
      const Traffic traffic;
      const DTensor rows = dispatch(x, moe::Routing(chosen, down));
      CHECK_EQ(traffic.names, std::vector<std::string>(3, "all_to_all"));
      CHECK_EQ(traffic.bytes, counts + arriving * 4 * (kWide + kPicks));
    }
    // The layer also sends the weights, and then the answers. Backward counts nothing again.
    const DTensor gate_up = randn({2 * ranks, 2, kWide}, mesh, {Shard(0)}).requires_grad();
    const DTensor weights = ones_like(chosen, {.dtype = DType::float32}).requires_grad();
    const Traffic traffic;
    const DTensor y = moe::swiglu_experts(x, chosen, weights, gate_up, down);
    CHECK_EQ(traffic.names, std::vector<std::string>(5, "all_to_all"));
    backward(y, {.grad = x});
    CHECK_EQ(traffic.names, std::vector<std::string>(8, "all_to_all"));
  });
}

TEST_CASE("routing refuses what does not fit") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    const DTensor x = zeros({3, 4}, mesh);
    const DTensor chosen = full({3, 2}, 1, mesh);
    const DTensor weights = zeros({3, 2}, mesh);
    const DTensor gate_up = zeros({2, 6, 4}, mesh);
    const DTensor down = zeros({2, 4, 3}, mesh);
    using moe::swiglu_experts;
    CHECK_ERROR(swiglu_experts(x, chosen + 1, weights, gate_up, down), "expert 2", "below 2");
    CHECK_ERROR(swiglu_experts(x, chosen - 3, weights, gate_up, down), "expert -2");
    CHECK_ERROR(swiglu_experts(x, weights, weights, gate_up, down), "int64", "float32");
    CHECK_ERROR(swiglu_experts(x, chosen, x, gate_up, down), "[3, 4], [3, 2] and [3, 4]");
    CHECK_ERROR(swiglu_experts(x, chosen, weights, down, down), "2 * hidden");
    CHECK_ERROR(swiglu_experts(to(x, DType::float64), chosen, weights, gate_up, down), "float64");
    const moe::Routing routing(chosen, down);
    CHECK_ERROR(dispatch(x.t(), routing), "[4, 3]", "[3, 2]");
    CHECK_ERROR(combine(x, routing), "[6, width]");
    CHECK_ERROR(combine(dispatch(x, routing), routing, x), "weights", "[3, 2]");
    CHECK_ERROR(routing.local_experts(x), "2 experts");
    CHECK_ERROR(grouped_matmul(x, down, full({2}, 2, mesh)), "add up to 4", "3 rows");
    CHECK_ERROR(grouped_matmul(x, down, arange(2, mesh) * 5 - 1), "size -1");
    CHECK_ERROR(grouped_matmul(x, gate_up, full({2}, 2, mesh)), "[groups, k, n]");
  });
}

}  // namespace
}  // namespace tessera::testing
