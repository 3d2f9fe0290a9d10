#include <cmath>
#include <set>

#include "tessera/dtensor/detail/op_plan.h"

#include "tests/moe/support.h"

namespace tessera::testing {
namespace {

using moe::Mixture;
using moe::MixtureOptions;

constexpr int64_t kExpertCount = 5;
const Shape kMixedShape = {3, 7, 6};

/// A layer in float64 with its input, whose last tokens are padding and NaN.
struct PlacedMixture {
  PlacedMixture(const MixtureOptions& options, const DeviceMesh& mesh)
      : layer(kMixedShape[2], 3, kExpertCount, options) {
    Placements tokens;
    for (const std::string& name : mesh.names()) {
      if (name == "ep") nn::parallelize(layer, mesh[name], {{"", nn::ExpertParallel{}}});
      if (name == "tp") nn::parallelize(layer, mesh[name], {{"", nn::ExpertTensorParallel{}}});
      tokens.push_back(name == "tp"   ? Placement()
                       : name == "cp" ? Shard(1, Split::zigzag())
                                      : Shard(0));
    }
    if (std::ranges::count(mesh.names(), "fsdp") > 0) nn::fully_shard(layer, mesh["fsdp"]);
    uint64_t seed = 10;
    for (const nn::NamedParameter& named : layer.named_parameters()) {
      named.parameter.place_by_default(mesh);
      named.parameter.set_value(seeded_leaf(named.parameter.shape(), ++seed, mesh) / 2);
    }
    x = seeded_leaf(kMixedShape, 1, mesh, tokens);
    mask = unsqueeze(arange_like(x, 1), 0) + 2 * unsqueeze(arange_like(x, 0), 1) < 7;
  }

  DTensor padded() const { return where(unsqueeze(mask, -1), x, NAN); }
  Tensors leaves() const {
    Tensors all = layer.parameters();
    all.push_back(x);
    return all;
  }
  DTensor weight(const std::string& name) const {
    const auto all = layer.named_parameters();
    return std::ranges::find(all, name, &nn::NamedParameter::name)->parameter.value();
  }

  /// With both losses added to every element.
  DTensor routed(bool recomputes = false) const {
    moe::RouterLog log;
    const auto run = [this, &log](const Tensors& in) { return layer(in[0], {mask, &log}); };
    const DTensor y = recomputes ? recompute(run, {padded()}) : run({padded()});
    return y + log.balance_loss() + log.z_loss() / 7;
  }

  /// True for the experts that each real token chooses, found by counting the better ones.
  DTensor dense_choices(const DTensor& scores) const {
    const DTensor keys = layer.bias.defined() ? scores + layer.bias.value() : scores;
    return (sum(unsqueeze(keys, -2) > unsqueeze(keys, -1), -1) < layer.options().top_k) &
           unsqueeze(mask, -1);
  }

  DTensor dense() const {
    const MixtureOptions& options = layer.options();
    const DTensor real = unsqueeze(mask, -1);
    const DTensor logits = linear(x, layer.router.value());
    const bool is_softmax = options.scoring == moe::Scoring::softmax;
    const DTensor scores = is_softmax ? softmax(logits, -1) : sigmoid(logits);
    const DTensor is_chosen = dense_choices(scores);
    DTensor factors = scores * is_chosen;
    if (options.normalize) factors = factors / where(real, sum(factors, -1, {.keepdim = true}), 1);
    if (options.capacity_factor) {
      const double share = 7.0 * static_cast<double>(options.top_k) / kExpertCount;
      factors = factors * (cumsum(is_chosen, 1) <= std::ceil(*options.capacity_factor * share));
    }
    DTensor y =
        dense_experts(x, factors * options.scale, layer.gate_up.value(), layer.down.value());
    if (options.shared_hidden > 0) {
      const DTensor shared = linear(silu(linear(x, weight("shared_expert.gate_proj.weight"))) *
                                        linear(x, weight("shared_expert.up_proj.weight")),
                                    weight("shared_expert.down_proj.weight"));
      y = y + real * shared * sigmoid(linear(x, weight("shared_expert_gate.weight")));
    }
    const DTensor tokens = to(sum(mask), DType::float64);
    const DTensor probabilities = real * scores / sum(scores, -1, {.keepdim = true});
    const DTensor balance =
        kExpertCount * sum(sum(is_chosen, {0, 1}) / tokens * sum(probabilities, {0, 1}) / tokens);
    return y + balance + sum(mask * pow(logsumexp(logits, -1), 2)) / tokens / 7;
  }

  Mixture layer;
  DTensor x;
  DTensor mask;
};

const MixtureOptions kMixtureOptions[] = {
    {},
    {.top_k = 1, .normalize = false, .shared_hidden = 4, .shared_gate = true},
    {.top_k = 3, .scoring = moe::Scoring::sigmoid, .scale = 2.5, .balancing_bias = true},
    {.capacity_factor = 0.6},
};

RANKS_TEST("a mixture with its losses is the dense formula on every mesh, despite NaN in padding") {
  on_ranks({1, 4, 6}, [](World& world) {
    const std::vector meshes = world.size() == 1 ? std::vector{"dp=1"}
                               : world.size() == 4
                                   ? std::vector{"ep=4", "ep=2,tp=2", "cp=2,ep=2"}
                                   : std::vector{"ep=6", "fsdp=2,ep=3", "dp=2,tp=3"};
    bool recomputes = false;
    for (const MixtureOptions& options : kMixtureOptions) {
      const PlacedMixture alone(options, DeviceMesh(world, {-1}).local());
      const std::vector<Tensor> wanted = with_gradients(alone.dense(), alone.leaves());
      for (const char* dims : meshes) {
        INFO(std::string(dims), ", options ", &options - kMixtureOptions);
        const PlacedMixture placed(options, {world, parse_mesh_dims(dims)});
        recomputes = !recomputes;
        check_close(with_gradients(placed.routed(recomputes), placed.leaves()), wanted);
      }
    }
  });
}

RANKS_TEST("loads count each real token once, and move the bias alike on every mesh") {
  on_ranks({4}, [](World& world) {
    const MixtureOptions& options = kMixtureOptions[2];
    const PlacedMixture alone(options, DeviceMesh(world, {-1}).local());
    const DTensor picks =
        sum(alone.dense_choices(sigmoid(linear(alone.x, alone.layer.router.value()))), {0, 1});
    const DTensor mean_picks = mean(to(picks, DType::float64));
    const Tensor moved = all_of(alone.layer.bias.value() + 0.25 * sign(mean_picks - picks));
    for (const char* dims : {"ep=4", "ep=2,tp=2", "dp=2,cp=2"}) {
      const PlacedMixture placed(options, {world, parse_mesh_dims(dims)});
      backward(sum(placed.routed(true)));
      const moe::Loads apart = moe::count_loads(placed.layer, [&] { placed.routed(); });
      CHECK(identical(apart.at(0).picks.local(), picks.local()));
      placed.layer.eval();
      placed.routed();
      const moe::Loads loads = moe::take_loads(placed.layer);
      CHECK(identical(loads.at(0).picks.local(), picks.local()));
      CHECK_EQ(moe::imbalance(loads), doctest::Approx((amax(picks) / mean_picks).item<double>()));
      moe::update_biases(loads, 0.25);
      CHECK_LT(distance(all_of(placed.layer.bias.value()), moved), 1e-12);
      CHECK_EQ(sum(moe::take_loads(placed.layer).at(0).picks).item<int64_t>(), 0);
    }
  });
}

TEST_CASE("a bias evens out a router that has favourites") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {{"ep", 2}});
    const Mixture layer(8, 2, 6, {.scoring = moe::Scoring::sigmoid, .balancing_bias = true});
    nn::parallelize(layer, mesh, {{"", nn::ExpertParallel{}}});
    manual_seed(3);
    nn::initialize(layer, mesh);
    const DTensor x = randn({300, 8}, mesh, {Shard(0)}) + 2;
    const NoGrad inference;
    std::vector<double> imbalances;
    for (int step = 0; step < 80; ++step) {
      layer(x);
      const moe::Loads loads = moe::take_loads(layer);
      imbalances.push_back(moe::imbalance(loads));
      moe::update_biases(loads, 0.005);
    }
    CHECK_GT(imbalances.front(), 2);
    CHECK_LT(imbalances.back(), 1.3);
  });
}

TEST_CASE("an expert without tokens has a gradient of zeros, so its weight decay goes on") {
  simulate(3, [](World& world) {
    const DeviceMesh mesh(world, {{"ep", 3}});
    const Mixture layer(4, 2, 6, {.top_k = 1});
    nn::parallelize(layer, mesh, {{"", nn::ExpertParallel{}}});
    nn::initialize(layer, mesh);
    layer.router.set_value(zeros({6, 4}, mesh));
    const Tensor before = all_of(slice(layer.down.stored(), 0, 1, {}) * 0.95);
    nn::AdamW optimizer(layer.parameters(), {.lr = 0.1, .weight_decay = 0.5});
    backward(sum(layer(ones({2, 4}, mesh, {Shard(0)}))));
    optimizer.step();
    CHECK_LT(distance(all_of(slice(layer.down.stored(), 0, 1, {})), before), 1e-7);
  });
}

TEST_CASE("changing counts make no new plans") {
  simulate(2, [](World& world) {
    const PlacedMixture placed({}, {world, {{"ep", 2}}});
    std::set<std::vector<int64_t>> loads;
    const auto step = [&] {
      backward(
          sum(placed.layer(to(randn(kMixedShape, placed.x.mesh(), {Shard(0)}), DType::float64))));
      loads.insert(moe::take_loads(placed.layer)[0].picks.to_vector<int64_t>());
    };
    step();
    step();
    const uint64_t plans = detail::plans_made();
    for (int i = 0; i < 8; ++i) step();
    CHECK_GT(loads.size(), 6);
    CHECK_EQ(detail::plans_made(), plans);
  });
}

TEST_CASE("a captured mixture is one op each way, and replays on other tokens and meshes") {
  simulate(4, [](World& world) {
    const auto inputs = [&](const char* dims, const Placements& cut, uint64_t seed) {
      const DeviceMesh mesh(world, parse_mesh_dims(dims));
      return Tensors{seeded_leaf({6, 4}, seed, mesh, cut), seeded_leaf({3, 4}, 2, mesh),
                     seeded_leaf({3, 4, 4}, 3, mesh, cut), seeded_leaf({3, 4, 2}, 4, mesh, cut)};
    };
    const auto passes = [](const Tensors& in) {
      const auto [weights, chosen] = topk(softmax(linear(in[0], in[1]), 1), 2);
      return grad(sum(sin(moe::swiglu_experts(in[0], chosen, weights, in[2], in[3]))), in);
    };
    const graph::Graph captured = graph::capture(passes, inputs("ep=4", {Shard(0)}, 1));
    const std::string text = to_string(captured);
    CHECK_NE(text.find("swiglu_experts("), std::string::npos);
    CHECK_NE(text.find("swiglu_experts_backward("), std::string::npos);
    const Tensors others = inputs("ep=2,tp=2", {Shard(0), Replicate()}, 9);
    const Tensors wanted = passes(others);
    const Tensors found = captured(others);
    for (size_t i = 0; i < wanted.size(); ++i)
      CHECK_LT(distance(all_of(found.at(i)), all_of(wanted[i])), 1e-12);
  });
}

TEST_CASE("a mixture refuses what does not fit") {
  CHECK_ERROR(Mixture(4, 2, 0), "experts 0");
  CHECK_ERROR(Mixture(4, 2, 1), "top_k is 2", "1 experts");
  CHECK_ERROR(Mixture(4, 2, 3, {.capacity_factor = 0}), "capacity_factor 0");
  CHECK_ERROR(Mixture(4, 2, 3, {.shared_gate = true}), "shared_hidden");
  CHECK_ERROR(moe::RouterLog().balance_loss(), "empty", ".log");
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {{"ep", 1}});
    const nn::Linear plain(2, 2);
    CHECK_ERROR(nn::parallelize(plain, mesh, {{"", nn::ExpertParallel{}}}), "module with experts");
    const PlacedMixture placed({}, mesh);
    CHECK_ERROR(placed.layer(placed.x.transpose(1, 2)), "[3, 6, 7]", "[..., 6]");
    CHECK_ERROR(placed.layer(placed.x, {placed.mask.t()}), "mask", "[7, 3]");
    CHECK_ERROR(moe::update_biases(moe::take_loads(placed.layer)), "balancing_bias");
  });
}

TEST_CASE("a recomputed mixture can be captured") {
  simulate(2, [](World& world) {
    const PlacedMixture placed({}, DeviceMesh(world, {{"ep", 2}}));
    const auto step = [&](const Tensors& in) {
      return grad(
          sum(square(recompute([&](const Tensors& x) { return placed.layer(x[0]); }, {in.back()}))),
          in);
    };
    const Tensors leaves = placed.leaves();
    const Tensors replayed = graph::capture(step, leaves)(leaves);
    check_close({all_of(replayed[0])}, {all_of(step(leaves)[0])});
  });
}

TEST_CASE("a mixture refuses what would be silently off") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"ep", 1}});
    const Mixture layer(4, 2, 3, {.capacity_factor = 1.0});
    nn::initialize(layer, mesh["ep"]);
    const DTensor x = randn({8, 4}, mesh["ep"]);
    moe::RouterLog log;
    layer(x, {.log = &log});
    log.z_loss();
    layer(randn({8, 4}, mesh));
    CHECK_ERROR(moe::take_loads(layer), "take_loads", "another mesh");
    moe::RouterLog without_counts(moe::count_loads(layer, [] {}));
    layer(x, {.log = &without_counts});
    CHECK_ERROR(without_counts.balance_loss(), "balance_loss", "had not run", "count_loads");
    CHECK_ERROR(layer(x, {.log = &log}), "RouterLog", "before this layer");
    CHECK_ERROR(
        nn::run_pipeline(layer, nn::PipelineSchedule::one_f_one_b(1, 2), 8,
                         [&](const nn::MicroBatch& part) { return sum(layer(part.of(x))); }),
        "Mixture", "one sequence");
  });
}

}  // namespace
}  // namespace tessera::testing
