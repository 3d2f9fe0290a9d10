#include "benchmarks/plans/jobs.h"

#include "tessera/mesh/detail/mesh_dims.h"
#include "tessera/models/plan_search.h"
#include "tessera/models/plans.h"

#include "examples/encoders/bert.h"
#include "examples/images/resnet.h"
#include "examples/recommender/recommender.h"

namespace tessera::benchmarks {
namespace {

using Meshes = std::vector<std::pair<Shape, int64_t>>;

/// It would lie on the host, so here it takes no memory.
Tensor without_values(const Shape& shape, DType dtype) {
  return Tensor::empty({}, dtype, Device::meta).expand(shape);
}

PlanJob decoder_job(std::string name, const models::DecoderConfig& config, int64_t length,
                    Meshes meshes) {
  const auto batch_of = [length](int64_t rows) {
    return models::next_token_batch(without_values({rows, length + 1}, DType::int64));
  };
  const auto by_hand = [=](const DeviceMesh& mesh, const HandPlan& plan, int64_t rows) {
    models::DecoderConfig own = config;
    own.recompute = plan.recompute_every > 0;
    own.recompute_every = std::max<int64_t>(plan.recompute_every, 1);
    own.recompute_cheap_ops_only = plan.cheap_ops_only;
    const models::Decoder model(own);
    models::shard(model, mesh,
                  {.sequence_parallel = plan.sequence_parallel,
                   .bfloat16 = true,
                   .shard_optimizer = plan.shard_optimizer});
    nn::initialize(model, mesh);
    models::Trainer(model, {.clip = 1}).step(batch_of(rows));
  };
  const auto by_search = [=](const DeviceMesh& mesh, int64_t rows, double memory_bytes) {
    const models::Decoder model(config);
    nn::mixed_precision(model);
    return models::find_plan(model, batch_of(rows), mesh, {.clip = 1},
                             {.memory_bytes = memory_bytes});
  };
  std::vector<std::string> roles = {"dp", "fsdp", "ep", "cp", "tp"};
  if (config.experts.count == 0) std::erase(roles, "ep");
  return {std::move(name), std::move(meshes), roles, true, true, by_hand, by_search};
}

/// Places an input: by a plan, or with "dp" and "fsdp" along the rows and with the mesh dims of
/// these names along the further dims.
using Place = std::function<DTensor(const char* name, const Tensor& whole,
                                    const std::vector<std::string>& further)>;
/// Runs a block, and recomputes it if the hand plan says so.
using RunBlock = std::function<DTensor(const nn::Layer& block, const DTensor& x)>;

template <class Model>
struct OwnModel {
  std::function<std::unique_ptr<Model>()> make;
  std::function<DTensor(const Model&, int64_t rows, const Place&, const RunBlock&)> loss;
  /// For the mesh dim of that name.
  std::function<nn::Plan(const Model&, const std::string& role)> plan_along;
  std::vector<std::string> units = {};
  std::function<std::function<void()>(const Model&)> optimizer = [](const Model& model) {
    return [adamw = std::make_shared<nn::AdamW>(model.parameters())] {
      adamw->step();
      adamw->zero_grad();
    };
  };
};

template <class Model>
void step_by_hand(const OwnModel<Model>& own, const DeviceMesh& mesh, const HandPlan& plan,
                  int64_t rows) {
  const std::unique_ptr<Model> model = own.make();
  std::vector<std::string> replicas;
  for (const std::string& role : mesh.names()) {
    const nn::Plan along = own.plan_along(*model, role);
    nn::parallelize(*model, mesh[role], along);
    if (along.empty() && role != "fsdp") replicas.push_back(role);
  }
  if (detail::has_dim(mesh, "fsdp")) nn::fully_shard(*model, mesh["fsdp"], {own.units});
  if (plan.shard_optimizer && !replicas.empty())
    nn::shard_optimizer(*model, mesh.slice(replicas), {own.units});
  nn::initialize(*model, mesh);
  const std::function<void()> end_step = own.optimizer(*model);
  const auto place = [&](const char*, const Tensor& whole,
                         const std::vector<std::string>& further) {
    Placements placements;
    for (const std::string& role : mesh.names()) {
      const auto dim = static_cast<int>(std::ranges::find(further, role) - further.begin());
      placements.push_back(role == "dp" || role == "fsdp" ? Shard(0)
                           : dim < std::ssize(further)    ? Shard(dim + 1)
                                                          : Placement());
    }
    return distribute_tensor(whole, mesh, placements, {.from_own_copy = true});
  };
  int64_t blocks = 0;
  const auto run = [&](const nn::Layer& block, const DTensor& x) {
    if (plan.recompute_every == 0 || blocks++ % plan.recompute_every != 0) return block(x);
    return recompute([&block](const std::vector<DTensor>& in) { return block(in[0]); }, {x},
                     {plan.cheap_ops_only});
  };
  own.loss(*model, rows, place, run).backward();
  end_step();
}

template <class Model>
PlanJob own_job(PlanJob job, const OwnModel<Model>& own) {
  job.step_by_hand = [own](const DeviceMesh& mesh, const HandPlan& plan, int64_t rows) {
    step_by_hand(own, mesh, plan, rows);
  };
  job.search = [own](const DeviceMesh& mesh, int64_t rows, double memory_bytes) {
    const std::unique_ptr<Model> model = own.make();
    const auto place = [&](const char* name, const Tensor& whole, const std::vector<std::string>&) {
      return search::input(*model, name, whole);
    };
    const auto run = [](const nn::Layer& block, const DTensor& x) { return block(x); };
    return search::find_plan(
        *model, [&] { return own.loss(*model, rows, place, run); }, mesh,
        {.memory_bytes = memory_bytes, .optimizer = [&] { return own.optimizer(*model); }});
  };
  return job;
}

template <class Model, class... Arguments>
std::unique_ptr<Model> in_bfloat16(const Arguments&... arguments) {
  auto model = std::make_unique<Model>(arguments...);
  nn::mixed_precision(*model);
  return model;
}

PlanJob bert_job() {
  using examples::Bert;
  const auto loss = [](const Bert& model, int64_t rows, const Place& place, const RunBlock&) {
    const DTensor tokens = place("tokens", without_values({rows, 512}, DType::int64), {"cp"});
    const DTensor wanted = place("wanted", without_values({rows, 1024}, DType::float32), {});
    return mse_loss(model(tokens, tokens != 0, attention).to(DType::float32).mean(1), wanted);
  };
  return own_job<Bert>(
      {"BERT large",
       {{{8}, 512}, {{4, 8}, 256}, {{4, 2, 8}, 32}},
       {"dp", "fsdp", "cp", "tp"},
       false,
       false},
      {.make = [] { return in_bfloat16<Bert>(models::ConfigFile(TESSERA_BERT_CONFIG)); },
       .loss = loss,
       .plan_along =
           [](const Bert& model, const std::string& role) {
             return role == "tp" ? model.tensor_parallel_plan() : nn::Plan();
           },
       .units = {"encoder.layer.*"}});
}

PlanJob resnet_job() {
  using examples::ResNet;
  const auto loss = [](const ResNet& model, int64_t rows, const Place& place, const RunBlock& run) {
    DTensor x = place("pixels", without_values({rows, 3, 8192, 8192}, DType::bfloat16),
                      {"", "rows", "columns"});
    x = max_pool2d(relu(run(model.stem, x)), 3, {.stride = 2, .padding = 1});
    for (const examples::Bottleneck& block : model.blocks) x = run(block, x);
    return cross_entropy(model.classifier(mean(x, {2, 3})).to(DType::float32),
                         place("labels", without_values({rows}, DType::int64), {}));
  };
  return own_job<ResNet>(
      {"ResNet-50",
       {{{8}, 1}, {{2, 8}, 2}, {{2, 4, 8}, 2}},
       {"dp", "rows", "columns"},
       false,
       true},
      {.make =
           [] {
             return in_bfloat16<ResNet>(64, std::vector<int64_t>{256, 512, 1024, 2048},
                                        std::vector{3, 4, 6, 3}, 1000);
           },
       .loss = loss,
       .plan_along = [](const ResNet&, const std::string&) { return nn::Plan(); }});
}

PlanJob recommender_job() {
  using examples::Recommender;
  const auto loss = [](const Recommender& model, int64_t rows, const Place& place,
                       const RunBlock&) {
    const auto numbers = [&](const char* name, int64_t count, DType dtype = DType::int64) {
      return place(name, without_values({count}, dtype), {});
    };
    const DTensor seen = numbers("seen", 32 * rows);
    const DTensor offsets = numbers("offsets", rows);
    const DTensor scores = model(seen, offsets, numbers("item", rows));
    return binary_cross_entropy_with_logits(scores, numbers("clicked", rows, DType::float32));
  };
  const auto plan_along = [](const Recommender&, const std::string& role) -> nn::Plan {
    if (role == "table_rows") return {{"history", nn::RowWise()}, {"item", nn::RowWise()}};
    if (role == "table_columns") return {{"history", nn::ColumnWise()}, {"item", nn::ColumnWise()}};
    return {};
  };
  const auto optimizer = [](const Recommender& model) {
    return [tables = std::make_shared<nn::RowWiseAdagrad>(
                std::vector{model.history.weight.stored(), model.item.weight.stored()}),
            rest = std::make_shared<nn::AdamW>(model.score.parameters())] {
      tables->step();
      rest->step();
      tables->zero_grad();
      rest->zero_grad();
    };
  };
  return own_job<Recommender>(
      {"Recommender",
       {{{8}, 65536}, {{4, 8}, 65536}, {{2, 4, 8}, 262144}},
       {"dp", "table_rows", "table_columns"},
       false,
       false},
      {.make = [] { return std::make_unique<Recommender>(100'000'000, 128); },
       .loss = loss,
       .plan_along = plan_along,
       .optimizer = optimizer});
}

struct UnequalMlp : nn::Module {
  static constexpr std::array<int64_t, 9> kWidths = {1024,  65536, 512,  512, 32768,
                                                     32768, 256,   4096, 16};

  UnequalMlp() {
    for (size_t i = 1; i < kWidths.size(); ++i) {
      nn::Sequential& layer = layers.emplace_back();
      layer.emplace_back<nn::Linear>(kWidths[i - 1], kWidths[i]);
      if (i + 1 < kWidths.size()) layer.emplace_back<nn::GELU>();
    }
    add("layers", layers);
  }

  nn::ModuleList<nn::Sequential> layers;
};

PlanJob mlp_job() {
  const auto loss = [](const UnequalMlp& model, int64_t rows, const Place& place,
                       const RunBlock& run) {
    DTensor x =
        place("features", without_values({rows, UnequalMlp::kWidths[0]}, DType::bfloat16), {});
    for (const nn::Sequential& layer : model.layers) x = run(layer, x);
    return cross_entropy(x.to(DType::float32),
                         place("labels", without_values({rows}, DType::int64), {}));
  };
  const auto plan_along = [](const UnequalMlp& model, const std::string& role) {
    nn::Plan plan;
    for (int i = 0; role == "tp" && i < model.layers.size(); i += 2) {
      plan.push_back({"layers." + std::to_string(i) + ".0", nn::ColumnWise()});
      plan.push_back({"layers." + std::to_string(i + 1) + ".0", nn::RowWise()});
    }
    return plan;
  };
  return own_job<UnequalMlp>(
      {"Unequal MLP",
       {{{8}, 16384}, {{4, 8}, 65536}, {{2, 4, 8}, 16384}},
       {"dp", "fsdp", "tp"},
       false,
       true},
      {.make = [] { return in_bfloat16<UnequalMlp>(); }, .loss = loss, .plan_along = plan_along});
}

}  // namespace

std::vector<PlanJob> plan_jobs(int64_t layer_factor) {
  const models::DecoderConfig llama_8b{.vocabulary = 128256,
                                       .layers = 32 * layer_factor,
                                       .width = 4096,
                                       .hidden = 14336,
                                       .heads = 32,
                                       .kv_heads = 8,
                                       .context = 8192};
  const models::DecoderConfig llama_70b{.vocabulary = 128256,
                                        .layers = 80 * layer_factor,
                                        .width = 8192,
                                        .hidden = 28672,
                                        .heads = 64,
                                        .kv_heads = 8,
                                        .context = 8192};
  const models::DecoderConfig gpt2{.vocabulary = 50257,
                                   .layers = 12 * layer_factor,
                                   .width = 768,
                                   .hidden = 3072,
                                   .heads = 12,
                                   .model_type = "gpt2",
                                   .context = 1024,
                                   .activation = models::Activation::gelu_tanh,
                                   .tied = true,
                                   .attention_bias = true,
                                   .mlp_bias = true};
  const models::DecoderConfig mixtral{.vocabulary = 32000,
                                      .layers = 32 * layer_factor,
                                      .width = 4096,
                                      .hidden = 14336,
                                      .heads = 32,
                                      .kv_heads = 8,
                                      .model_type = "mixtral",
                                      .context = 4096,
                                      .experts = {.count = 8, .hidden = 14336}};
  return {
      decoder_job("Llama 8B", llama_8b, 8192, {{{8}, 8}, {{8, 8}, 64}, {{8, 4, 8}, 32}}),
      decoder_job("Llama 70B", llama_70b, 8192, {{{128}, 128}, {{32, 8}, 128}, {{32, 4, 8}, 256}}),
      decoder_job("GPT-2", gpt2, 1024, {{{8}, 256}, {{4, 8}, 128}, {{2, 4, 4}, 8}}),
      decoder_job("Mixtral 8x7B", mixtral, 4096, {{{64}, 64}, {{8, 8}, 128}, {{8, 4, 8}, 128}}),
      bert_job(),
      resnet_job(),
      recommender_job(),
      mlp_job()};
}

}  // namespace tessera::benchmarks
