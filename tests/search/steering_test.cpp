// Any plan, however poor, gives the losses and the weights of one rank.

#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/search/detail/elimination.h"

#include "examples/images/resnet.h"
#include "examples/recommender/recommender.h"
#include "tests/search/support.h"
#include "tests/support/decoders.h"

namespace tessera::testing {
namespace {

/// `place` makes an input: by the plan, or on one rank alone.
using PlaceInput = std::function<DTensor(const char* name, const Tensor& whole)>;

template <class Model>
struct SteeredJob {
  std::function<std::unique_ptr<Model>()> make;
  /// The search sees the first `turn`. Later ones may have other sizes.
  std::function<DTensor(const Model&, const PlaceInput&, int turn)> loss;
};

/// Half of the choices are the solver's, so that some cuts last for more than one op.
template <class Model>
search::Plan draw_plan(const SteeredJob<Model>& job, const std::vector<MeshDim>& dims, Dice& dice) {
  const std::unique_ptr<Model> model = job.make();
  const auto place = [&](const char* name, const Tensor& whole) {
    return search::input(*model, name, whole);
  };
  std::optional<search::Plan> plan;
  with_choices(
      *model, [&] { return job.loss(*model, place, 0); }, dims, load_hardware("cpu"),
      [&](const OpenChoices& open) {
        detail::Assignment states = detail::solve_by_elimination(open.problem(), 1);
        const int rarity = dice.pick<int>({1, 2, 8});
        for (size_t i = 0; i < states.size(); ++i) {
          if (dice.one_in(rarity))
            states[i] = dice.below(std::ssize(*open.choices.variables[i].strategies));
        }
        detail::Forecast::Recomputed recomputed =
            open.forecast.everywhere(detail::Recomputation::none);
        for (detail::Recomputation& own : recomputed)
          own = static_cast<detail::Recomputation>(dice.below(3));
        plan = open.plan_for(states, recomputed);
      });
  return detail::PlanData::wrap(detail::parse_plan(to_json(*plan), "drawn"));
}

/// The losses of two steps and of an evaluation, and then all parameters.
template <class Model>
std::vector<Tensor> train_briefly(const SteeredJob<Model>& job, const DeviceMesh& mesh,
                                  const search::Plan* plan) {
  const std::unique_ptr<Model> model = job.make();
  if (plan != nullptr) plan->apply(*model, mesh);
  manual_seed(5);
  nn::initialize(*model, mesh);
  const auto place = [&](const char* name, const Tensor& whole) {
    return plan ? search::input(*model, name, whole)
                : distribute_tensor(whole, mesh, Placements(mesh.ndim()));
  };
  nn::SGD optimizer(model->parameters(), {.lr = 0.05});
  std::vector<Tensor> results;
  for (int turn = 0; turn < 2; ++turn) {
    const DTensor loss = job.loss(*model, place, turn);
    if (loss.needs_grad()) loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    results.push_back(loss.full_tensor().local());
  }
  for (const nn::NamedParameter& named : model->distinct_parameters())
    results.push_back(named.parameter.stored().full_tensor().local());
  const NoGrad inference;
  model->eval();
  results.push_back(job.loss(*model, place, 0).full_tensor().local());
  return results;
}

template <class Model>
void check_drawn_plans(const SteeredJob<Model>& job, int seeds = 2) {
  on_ranks({3, 4}, [&](World& world) {
    const std::vector<MeshDim> dims = world.size() == 3 ? std::vector<MeshDim>{{"a", 3}}
                                                        : std::vector<MeshDim>{{"a", 2}, {"b", 2}};
    const DeviceMesh mesh(world, dims);
    const std::vector<Tensor> wanted = train_briefly(job, mesh.local(), nullptr);
    for (int seed = 0; seed < seed_count(seeds); ++seed) {
      Dice dice(seed);
      const std::string json = detail::broadcast_text(
          world, world.rank() == 0 ? to_json(draw_plan(job, dims, dice)) : "", 0);
      const search::Plan plan = detail::PlanData::wrap(detail::parse_plan(json, "drawn"));
      const std::vector<Tensor> got = train_briefly(job, mesh, &plan);
      double worst = 0;
      for (size_t i = 0; i < wanted.size(); ++i)
        worst = std::max(worst, distance(got[i], wanted[i]));
      CHECK_MESSAGE(worst < 2e-4, "seed ", seed, " is off by ", worst, " under\n", json);
    }
  });
}

SteeredJob<models::Decoder> decoder_job(const models::DecoderConfig& config,
                                        int64_t micro_batches = 1) {
  return {[=] { return std::make_unique<models::Decoder>(config); },
          [=](const models::Decoder& model, const PlaceInput&, int turn) {
            Batch batch = models::next_token_batch(
                drawn_indices({5 - turn, 10 + turn}, config.vocabulary, turn));
            if (turn == 1) batch.documents = drawn_indices(batch.tokens.shape(), 1, 0);
            return models::accumulate_gradients(model, batch, micro_batches);
          }};
}

/// It changes tensors in place, states a layout, recomputes by itself and calls a layer twice.
struct Unusual : nn::Module {
  Unusual() : first(6, 10), shared(10, 10), norm(10), scale({10}, nn::constant(1)) {
    add("first", first);
    add("shared", shared);
    add("norm", norm);
    add("scale", scale);
  }

  DTensor operator()(const DTensor& input) const {
    DTensor x = dropout(first(input), is_training() ? 0.2 : 0);
    x *= scale.value();
    write_slice_(x, x.narrow(1, 0, 3) * 2, 1, 4);
    x = x.redistribute(Placements(x.mesh().ndim(), Shard(0)));
    x = recompute([this](const std::vector<DTensor>& in) { return norm(shared(tanh(in[0] + 1))); },
                  {x});
    const std::vector<DTensor> halves = chunk(shared(x), 2, 1);
    x = cat({halves[1], sort(halves[0], 0).values}, 1);
    x.masked_fill_(x > 2, 0);
    return cumsum(x, 0).reshape({-1}) + logsumexp(x, 1).sum();
  }

  nn::Linear first;
  nn::Linear shared;
  nn::LayerNorm norm;
  nn::Parameter scale;
};

}  // namespace

RANKS_TEST("drawn plans train a Llama with dropout as one rank does") {
  check_drawn_plans(decoder_job({.vocabulary = 19,
                                 .layers = 2,
                                 .width = 10,
                                 .hidden = 13,
                                 .heads = 6,
                                 .kv_heads = 3,
                                 .depth = 4,
                                 .dropout = 0.1}));
}

RANKS_TEST("drawn plans train a GPT-2 in micro-batches as one rank does") {
  check_drawn_plans(decoder_job(gpt2_config(19, 12, 2, 10, 5), 2));
}

RANKS_TEST("drawn plans train a Mixtral as one rank does") {
  check_drawn_plans(decoder_job({.vocabulary = 19,
                                 .layers = 2,
                                 .width = 8,
                                 .hidden = 7,
                                 .heads = 2,
                                 .model_type = "mixtral",
                                 .experts = {.count = 5, .hidden = 7, .balance_loss = 0.01}}));
}

RANKS_TEST("drawn plans go with stages, tied weights and clipping") {
  const models::DecoderConfig config{.vocabulary = 19,
                                     .layers = 3,
                                     .width = 8,
                                     .hidden = 13,
                                     .heads = 4,
                                     .kv_heads = 2,
                                     .tied = true,
                                     .dropout = 0.1};
  const auto losses = [&](const DeviceMesh& mesh, const models::ShardOptions& options,
                          const std::string& schedule) {
    const models::Decoder model(config);
    models::shard(model, mesh, options);
    manual_seed(1);
    nn::initialize(model, mesh);
    models::Trainer trainer(model,
                            {.lr = 0.01, .clip = 0.5, .micro_batches = 3, .schedule = schedule});
    std::vector<double> all(3);
    for (int step = 0; step < 3; ++step)
      all[step] =
          trainer.step(models::next_token_batch(drawn_indices({7, 10}, 19, step))).item<double>();
    return Tensor::from(all, {3});
  };
  on_ranks({4}, [&](World& world) {
    const DeviceMesh mesh(world, {{"pp", 2}, {"a", 2}});
    const Tensor wanted = losses(mesh.local(), {}, "1f1b");
    for (int seed = 0; seed < seed_count(2); ++seed) {
      Dice dice(seed);
      const search::Plan plan = draw_plan(decoder_job(config), {{"a", 2}}, dice);
      const Tensor got = losses(mesh, {.stages_per_rank = 1 + seed / 2 % 2, .searched = plan},
                                seed % 2 == 0 ? "1f1b" : "zero-bubble");
      CHECK_MESSAGE(distance(got, wanted) < 1e-4, "seed ", seed, " under\n", to_json(plan));
    }
  });
}

RANKS_TEST("drawn plans train a ResNet as one rank does") {
  using examples::ResNet;
  check_drawn_plans<ResNet>(
      {[] { return std::make_unique<ResNet>(4, std::vector<int64_t>{8}, std::vector{1}, 3); },
       [](const ResNet& model, const PlaceInput& place, int turn) {
         return mean(
             square(model.scores(place("pixels", drawn_values({3, 3, 21 + turn, 18}, turn)))));
       }},
      1);
}

RANKS_TEST("drawn plans train tables with sparse gradients as one rank does") {
  using examples::Recommender;
  check_drawn_plans<Recommender>(
      {[] { return std::make_unique<Recommender>(23, 5); },
       [](const Recommender& model, const PlaceInput& place, int turn) {
         const DTensor seen = place("seen", drawn_indices({11}, 23, turn));
         const DTensor offsets = place("offsets", Tensor::from<int64_t>({0, 2, 2, 7, 8}));
         return mean(square(model(seen, offsets, place("item", drawn_indices({5}, 23, 7))) - 1));
       }});
}

RANKS_TEST(
    "drawn plans go with writes in place, stated layouts and a program's own recomputation") {
  check_drawn_plans<Unusual>(
      {[] { return std::make_unique<Unusual>(); },
       [](const Unusual& model, const PlaceInput& place, int turn) {
         return mean(tanh(model(place("x", drawn_values({7 + turn, 6}, turn))) / 30));
       }},
      6);
}

}  // namespace tessera::testing
