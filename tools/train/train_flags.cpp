#include "tools/train/train_flags.h"

#include <cmath>
#include <filesystem>
#include <limits>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tessera/checkpoint/checkpoint.h"
#include "tessera/models/model_folder.h"
#include "tessera/search/plan.h"

#include "tools/common/command_line.h"

namespace tessera::models {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(JsonlPosition, pass, examples, tokens)
}

namespace tessera::tools {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunSettings, text, init, steps, seed, lr, warmup, clip, dropout,
                                   batch, length, in_order, bfloat16, layers, width, hidden, heads,
                                   kv_heads, text_checksum, model_shape, data, data_position,
                                   micro_batches, lora, lora_alpha, lora_layers, experts,
                                   top_experts, balance_loss, z_loss)

namespace {

constexpr int64_t kMostSteps = 1 << 30;
constexpr const char* kSizeFlags[] = {"--layers",   "--width",   "--hidden",     "--heads",
                                      "--kv-heads", "--experts", "--top-experts"};

RunSettings saved_settings(const std::string& folder) {
  try {
    // Settings that were added after the checkpoint was made keep their defaults.
    nlohmann::json settings = RunSettings();
    settings.update(nlohmann::json::parse(read_checkpoint_text(folder, kSettingsName)));
    return settings.get<RunSettings>();
  } catch (const nlohmann::json::exception& error) {
    throw Error(
        fmt::format("{}: its settings are not those of tessera-train ({})", folder, error.what()));
  }
}

void check_real(const char* flag, double value, double most = std::numeric_limits<double>::max()) {
  if (value >= 0 && value <= most) return;
  throw Error(fmt::format("{} {} must be {}", flag, value,
                          most == 1 ? "from 0 to 1" : "finite and 0 or more"));
}

}  // namespace

void warn(const std::string& text) { fmt::print(stderr, "tessera-train: warning: {}\n", text); }

void warn_of_changes(const RunSettings& saved, const RunSettings& now) {
  const auto name = [](const RunSettings& settings) {
    const std::string& path = settings.data.empty() ? settings.text : settings.data[0];
    return path.empty() ? "the built-in text" : std::filesystem::absolute(path).string();
  };
  // Older checkpoints have only the flags.
  if (saved.text_checksum.empty() ? name(saved) != name(now)
                                  : saved.text_checksum != now.text_checksum) {
    warn(fmt::format(
        "the text is not the one that was saved: {} has other tokens than {} had, so the losses "
        "will not continue the earlier ones",
        name(now), name(saved)));
  }
  const std::string shape = saved.model_shape.empty() && saved.init.empty()
                                ? to_string(saved.llama())
                                : saved.model_shape;
  if (!shape.empty() && shape != now.model_shape) {
    warn(fmt::format(
        "the model's shape is not the one that was saved, so its weights will mean something else: "
        "it had {}, and now has {}",
        shape, now.model_shape));
  }
}

std::string to_text(RunSettings settings) {
  for (std::string* path : {&settings.text, &settings.init}) {
    if (!path->empty()) *path = std::filesystem::absolute(*path).string();
  }
  for (std::string& path : settings.data) path = std::filesystem::absolute(path).string();
  return nlohmann::json(settings).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void TrainFlags::add_to(FlagParser& parser) {
  const auto add_size = [&](const char* name, int64_t& value, const char* help, int64_t most) {
    parser.add_number(name, value, help, 1, most);
  };
  parser.add_path("--text", text, "A plain text to learn; by default some made-up stories");
  parser.add_paths(
      "--data", data,
      "JSONL files whose lines have text, or prompt and completion, or input_ids and labels");
  parser.add_path("--init", init,
                  "Fine-tune the model in this Hugging Face folder, with its tokenizer");
  parser.add_text(
      "--mesh", mesh,
      "Of pp, dp, fsdp, ep, cp and tp, such as dp=2,tp=2; simulated unless under mpirun. A "
      "dim left out is 1, and -1 takes the rest. With auto, it searches for a mesh and a plan; "
      "auto=4 simulates 4 ranks");
  parser.add_real("--memory", memory,
                  "Search for a plan within so many bytes on each rank, such as 70e9");
  parser.add_path("--plan", plan,
                  "Use the plan in this file; if there is none, search for one and keep it there");
  parser.add_device(device);
  parser.add_number("--steps", steps, "Optimizer steps; 0 only evaluates", 0, kMostSteps);
  parser.add_number("--seed", seed, "For the weights, the batches, dropout and the sample", 0,
                    std::numeric_limits<int64_t>::max());
  parser.add_real("--lr", lr,
                  "The highest learning rate; after --warmup it falls to a tenth by the last step. "
                  "With --init the default is 2e-5 on --data, and 2e-4 with --lora");
  add_size("--warmup", warmup, "The step at which the rate has risen to --lr", kMostSteps);
  parser.add_real("--clip", clip, "The most that the gradients' norm may be; 0 for no limit");
  parser.add_real("--dropout", dropout, "The probability of dropout");
  add_size("--batch", batch, "Rows in a step, over all ranks", 1 << 16);
  add_size("--micro-batches", micro_batches,
           "The parts in which a step's rows pass through the model, to save memory; with pp the "
           "default is up to 4 for each of its ranks",
           1 << 16);
  add_size("--length", length,
           "Tokens in a row; with --init the default is up to 512 on --data, or with --lora",
           1 << 20);
  parser.add_switch("--in-order", in_order,
                    "Read the text or the data from its start, not in a random order");
  add_size("--layers", layers, "Transformer blocks", 1024);
  add_size("--width", width, "The size of the residual stream", 1 << 16);
  add_size("--hidden", hidden, "The inner size of the MLP, or of each expert", 1 << 18);
  add_size("--heads", heads, "Query heads", 1024);
  add_size("--kv-heads", kv_heads,
           "Key and value heads; by default half of --heads if that is even", 1024);
  add_size("--experts", experts, "Give each block so many experts in place of its MLP", 1 << 14);
  add_size("--top-experts", top_experts, "How many of them each token chooses", 1 << 14);
  parser.add_real("--balance-loss", balance_loss,
                  "The factor of the loss that evens out the experts' load; -1 takes 0.01, or with "
                  "--init that of the config");
  parser.add_real("--z-loss", z_loss,
                  "The factor of the loss that keeps the routers' logits small");
  add_size("--lora", lora, "Train only adapters of this rank, on a model from --init", 1 << 16);
  parser.add_real("--lora-alpha", lora_alpha,
                  "An adapter's output is multiplied by this over the rank; 0 takes the rank");
  parser.add_text("--lora-layers", lora_layers,
                  "The layers of each block that get one, such as q_proj,v_proj; by default all");
  parser.add_paths("--eval", eval,
                   "JSONL files, or a plain text, whose loss and perplexity to report");
  add_size("--eval-every", eval_every,
           "Evaluate after every so many steps, and not only at the start and the end", kMostSteps);
  parser.add_switch("--int8", int8, "Evaluate with the weights that tessera-generate --int8 has");
  parser.add_path("--metrics", metrics,
                  "Write each step's and each evaluation's figures to this file, as JSON lines");
  parser.add_switch("--bfloat16", bfloat16,
                    "Compute in bfloat16, with float32 weights and gradients");
  parser.add_switch("--sequence-parallel", sequence_parallel,
                    "Cut the sequence along tp between the projections");
  parallel.add_to(parser);
  parser.add_switch("--compare", compare,
                    "Train on one rank too, and show its losses beside the mesh's");
  parser.add_path("--save", save,
                  "Keep a checkpoint in this folder, at the end, on SIGTERM or SIGUSR1, and as "
                  "--save-every says");
  add_size("--save-every", save_every, "Save in the background after every so many steps",
           kMostSteps);
  add_size("--stop-after", stop_after,
           "Save and stop after this step, leaving the schedule as it is", kMostSteps);
  parser.add_path("--resume", resume, "Go on from this checkpoint, on any mesh, with its settings");
  parser.add_path("--run", run,
                  "Go on from this folder if it holds a checkpoint, and else start; save there");
  add_size("--keep", keep,
           "How many checkpoints the folder keeps; by default as before, at first 1", kMostSteps);
  parser.add_path("--export", export_to,
                  "At the end, write the model as a Hugging Face folder, with any adapters merged");
  parser.add_path("--export-adapter", export_adapter,
                  "At the end, write the adapters as a folder that PEFT loads");
}

void TrainFlags::check_search(const FlagParser& parser) {
  check_memory_flag(parser, memory);
  if (!has_searched_plan()) return;
  if (!parser.was_given("--mesh")) mesh = "auto";
  if (chooses_mesh() && mesh_dims().size() > 1)
    throw Error("--mesh: auto stands for the whole mesh; give it alone");
  for (const char* flag : {"--sequence-parallel", "--shard-optimizer", "--recompute",
                           "--recompute-every", "--recompute-cheap-ops", "--int8"}) {
    if (parser.was_given(flag))
      throw Error(
          fmt::format("{} cannot go with --mesh auto, --memory or --plan; leave it out", flag));
  }
}

void TrainFlags::check_data(const FlagParser& parser) {
  if (parser.was_given("--text") && parser.was_given("--data"))
    throw Error("--text cannot go with --data; leave one out");
  // Either takes the place of what a resumed run had.
  if (parser.was_given("--text")) data.clear();
  if (parser.was_given("--data")) text.clear();
  const bool has_nothing_to_learn = !init.empty() && text.empty() && data.empty() && resume.empty();
  if (!eval.empty() && has_nothing_to_learn && !parser.was_given("--steps")) steps = 0;
  if (steps == 0 && eval.empty() && export_to.empty() && export_adapter.empty())
    throw Error(
        "--steps is \"0\"; it must be a whole number from 1 up, unless there is something to "
        "--eval or --export");
  if (eval.empty() && eval_every > 0)
    throw Error("--eval-every needs something to evaluate; add --eval FILE");
  if (steps == 0 && !save.empty())
    throw Error(
        "a run that only evaluates saves nothing; leave out --save and --run, and use --resume to "
        "evaluate a checkpoint");
  if (!int8) return;
  if (init.empty() || steps > 0 || !resume.empty() || !export_to.empty() || lora > 0 || bfloat16) {
    throw Error(
        "--int8 only evaluates a model as it is; give it with --init and --eval, and without "
        "training, saving or --bfloat16");
  }
  if (std::ranges::count(mesh_dims(), "fsdp", &MeshDim::name) > 0)
    throw Error("--int8 cannot go with fsdp in --mesh; use dp or tp");
  if (parallel.shard_optimizer) throw Error("--int8 has no optimizer; leave out --shard-optimizer");
}

void TrainFlags::check_experts(const FlagParser& parser) {
  if (balance_loss != -1) check_real("--balance-loss", balance_loss);
  check_real("--z-loss", z_loss);
  // PyTorch's grouped product, which transformers runs an export with, needs aligned rows.
  if (experts > 0 && !parser.was_given("--hidden")) hidden = 280;
  if (experts == 1 && !parser.was_given("--top-experts")) top_experts = 1;
  if (experts > 0 && top_experts > experts) {
    throw Error(fmt::format("--top-experts {} must be at most --experts {}", top_experts, experts));
  }
  const bool is_asked = parser.was_given("--top-experts") || parser.was_given("--balance-loss") ||
                        parser.was_given("--z-loss");
  const bool has_ep =
      !has_searched_plan() && std::ranges::count(mesh_dims(), "ep", &MeshDim::name) > 0;
  if (!is_asked && !has_ep) return;
  if ((init.empty() ? experts : models::ModelFolder(init).config.experts.count) > 0) return;
  if (is_asked) {
    throw Error(
        "--top-experts, --balance-loss and --z-loss need a model with experts; add --experts N, or "
        "give --init such a model");
  }
  warnings.emplace_back("the model has no experts, so ep in --mesh does what dp would");
}

void TrainFlags::check_adapters(const FlagParser& parser) const {
  check_real("--lora-alpha", lora_alpha);
  if (lora > 0 && init.empty()) throw Error("--lora needs a model to adapt; add --init MODEL_DIR");
  for (const char* flag : {"--lora-alpha", "--lora-layers", "--export-adapter"}) {
    if (lora == 0 && parser.was_given(flag))
      throw Error(fmt::format("{} needs adapters; add --lora RANK", flag));
  }
  if (!resume.empty() &&
      (lora != saved.lora || lora_alpha != saved.lora_alpha || lora_layers != saved.lora_layers)) {
    throw Error(
        fmt::format("--lora, --lora-alpha and --lora-layers must stay as {} has them; leave them "
                    "out, or export that run and start from the export",
                    resume));
  }
  const auto place = [](const std::string& path) {
    std::error_code ignored;
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path) / "", ignored) / "";
  };
  if (!export_to.empty() && !export_adapter.empty() && place(export_to) == place(export_adapter)) {
    throw Error(
        "--export and --export-adapter name the same folder, where transformers would apply the "
        "adapter a second time; give two");
  }
}

// A run on a plain text without adapters keeps the defaults with which it was released.
void TrainFlags::take_fine_tuning_defaults(const FlagParser& parser) {
  if (init.empty() || !resume.empty()) return;
  if (data.empty() && lora == 0 && steps > 0) {
    if (!parser.was_given("--lr")) {
      warnings.push_back(fmt::format(
          "the rate {} suits a new model, and may ruin a pretrained one; try --lr 2e-5", lr));
    }
  } else {
    if (!parser.was_given("--lr")) lr = lora > 0 ? 2e-4 : 2e-5;
    if (!parser.was_given("--length"))
      length = std::min<int64_t>(models::ModelFolder(init).config.context, 512);
  }
  if (steps > 0 && text.empty() && data.empty()) {
    warnings.emplace_back("there is no --data or --text, so it learns the built-in stories");
  }
}

void TrainFlags::complete(FlagParser& parser, int argc, char** argv) {
  if (!run.empty()) {
    for (const char* flag : {"--save", "--resume", "--compare"}) {
      if (!parser.was_given(flag)) continue;
      throw Error(
          fmt::format("{} cannot go with --run, which resumes from its folder and saves "
                      "there; leave one out",
                      flag));
    }
    save = run;
    if (!kept_checkpoints(run).empty()) resume = run;
  }
  if (!resume.empty()) {
    saved = saved_settings(resume);
    static_cast<RunSettings&>(*this) = saved;
    parser.parse(argc, argv);
  }
  parallel.complete(parser);
  check_search(parser);
  has_micro_batches = parser.was_given("--micro-batches") || micro_batches > 1;
  if (std::ranges::count(mesh_dims(), "pp", &MeshDim::name) == 0) {
    for (const char* flag : {"--schedule", "--stages-per-rank"}) {
      if (parser.was_given(flag))
        warnings.push_back(fmt::format("{} does nothing without pp in --mesh", flag));
    }
  }
  check_adapters(parser);
  check_real("--lr", lr);
  check_real("--clip", clip);
  check_real("--dropout", dropout, 1);
  if (save.empty() && (save_every > 0 || stop_after > 0)) {
    if (resume.empty()) {
      throw Error("--save-every and --stop-after need a folder to save in; add --save DIR");
    }
    save = resume;
  }
  if (save.empty() && keep > 0) {
    throw Error("--keep needs a folder to save in; add --run DIR or --save DIR");
  }
  if (compare && !resume.empty()) {
    throw Error("--compare starts from the first step, so it cannot go with --resume");
  }
  for (const char* flag : kSizeFlags) {
    if (!init.empty() && parser.was_given(flag)) {
      throw Error(fmt::format("{} cannot go with --init, whose config gives the sizes", flag));
    }
  }
  check_experts(parser);
  check_data(parser);
  take_fine_tuning_defaults(parser);
  std::error_code ignored;
  if (!init.empty() && std::filesystem::equivalent(init, export_to, ignored)) {
    throw Error("--export would overwrite the model that --init reads; give another folder");
  }
}

std::vector<MeshDim> TrainFlags::mesh_dims() const {
  // A plan's dims have any names.
  return has_searched_plan() ? parse_mesh_dims(mesh == "auto" ? "auto=-1" : mesh)
                             : parse_training_mesh(mesh);
}

int TrainFlags::simulated_ranks() const {
  const bool follows_plan =
      mesh == "auto" && !plan.empty() && !find_launcher() && std::filesystem::exists(plan);
  return simulated_ranks_for(follows_plan ? "of " + plan : mesh,
                             follows_plan ? search::load_plan(plan).mesh_dims() : mesh_dims());
}

models::DecoderConfig RunSettings::llama() const {
  const int64_t key_heads = kv_heads > 0 ? kv_heads : heads % 2 == 0 ? heads / 2 : heads;
  if (heads % key_heads != 0) {
    throw Error(fmt::format("--heads {} must be a multiple of --kv-heads {}", heads, key_heads));
  }
  // Rotary positions need an even depth. The heads need not add up to the width.
  models::DecoderConfig config{.vocabulary = 256,
                               .layers = layers,
                               .width = width,
                               .hidden = hidden,
                               .heads = heads,
                               .kv_heads = key_heads,
                               .depth = std::max<int64_t>(width / heads / 2 * 2, 2),
                               .context = length + 1};
  if (experts == 0) return config;
  config.model_type = "mixtral";
  config.experts = {.count = experts,
                    .top_k = top_experts,
                    .hidden = hidden,
                    .balance_loss = 0.01,
                    .pools_layers = false};
  return config;
}

}  // namespace tessera::tools
