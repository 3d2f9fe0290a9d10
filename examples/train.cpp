// tessera-train: trains a small Llama on the bytes of a text, or fine-tunes a downloaded model.

#include <cmath>

#include <fmt/core.h>

#include "tessera/base/detail/utf8.h"
#include "tessera/checkpoint/checkpoint.h"
#include "tessera/launch/stop_requests.h"
#include "tessera/nn/schedule.h"
#include "tessera/ops/random.h"

#include "examples/common/command_line.h"
#include "examples/common/corpus.h"
#include "examples/common/decoder.h"
#include "examples/common/model_folder.h"
#include "examples/common/progress.h"
#include "examples/common/run_outputs.h"
#include "examples/common/train_flags.h"
#include "examples/common/training.h"

namespace {

using namespace tessera;
using namespace tessera::examples;

/// The model that the flags ask for, in training on a mesh.
class Learner {
 public:
  Learner(const TrainFlags& flags, const DeviceMesh& mesh) {
    if (flags.init.empty()) {
      fresh_.emplace(flags.llama(flags.recompute));
    } else {
      folder_.emplace(ModelFolder::open(flags.init, {flags.dropout, flags.recompute}));
      if (flags.length > folder_->context) {
        throw Error(fmt::format("--length {} is more than the model's context, {}", flags.length,
                                folder_->context));
      }
    }
    training.emplace(shardable(), mesh,
                     StepOptions{flags.lr, flags.clip, flags.sequence_parallel, flags.bfloat16},
                     [&] {
                       manual_seed(flags.seed);
                       folder_ ? void(folder_->read_weights(mesh)) : nn::initialize(model(), mesh);
                     });
  }

  const LanguageModel& model() const { return *shardable().model; }
  const std::string& shape() const { return shardable().shape; }

  std::optional<Training> training;

 private:
  const ShardableModel& shardable() const { return folder_ ? *folder_ : *fresh_; }

  std::optional<ShardableModel> fresh_;
  std::optional<ModelFolder> folder_;
};

/// The model's continuation of the text's opening, made safe for a terminal.
std::string sample(const LanguageModel& model, const DeviceMesh& mesh, const Corpus& corpus,
                   const Tokenizer* tokenizer, int64_t length) {
  // It has seen no longer rows.
  const int64_t total = std::min<int64_t>(length + 1, tokenizer ? 48 : 256);
  std::vector<int64_t> tokens = corpus.opening(std::max<int64_t>(total / 8, 1));
  model.train(false);
  Decoder decoder(model, mesh);
  for (std::vector<int64_t> unread = tokens; std::ssize(tokens) < total; unread = {tokens.back()}) {
    tokens.push_back(Decoder::choose(decoder.feed(unread), {.temperature = 0.7}));
  }
  std::string bytes;
  for (const int64_t token : tokens) {
    bytes += tokenizer ? tokenizer->decode(token) : std::string(1, static_cast<char>(token));
  }
  return detail::replace_control_characters(bytes, U"\n");
}

/// A step of the one-rank model, with the random numbers that the mesh's step had.
double step_alone(Learner& alone, const Batch& batch, double lr_factor, GeneratorState before) {
  const GeneratorState after = generator_state();
  set_generator_state(before);
  const double loss = alone.training->step(batch, lr_factor);
  set_generator_state(after);
  return loss;
}

void introduce(const TrainFlags& flags, const LanguageModel& model, const Corpus& corpus,
               const DeviceMesh& mesh) {
  int64_t weights = 0;
  for (const DTensor& parameter : model.parameters()) weights += parameter.numel();
  const LlamaConfig llama = flags.llama();
  const std::string name = flags.init.empty()
                               ? fmt::format("A Llama ({}/{} heads, hidden {})", llama.heads,
                                             llama.kv_heads, llama.hidden)
                               : flags.init;
  print_now(fmt::format("{} of {} weights on {} tokens, in batches of {}x{}, on {} {}\n", name,
                        weights, corpus.size(), flags.batch, flags.length,
                        find_launcher() ? "the" : "a simulated", to_string(mesh)));
}

void train(World& world, const TrainFlags& flags) {
  const bool speaks = world.rank() == 0;
  const DeviceMesh mesh(world, flags.mesh_dims(), {.device = flags.device});
  std::optional<Learner> alone;
  if (flags.compare && speaks) alone.emplace(flags, mesh.local());
  Learner learner(flags, mesh);
  std::optional<Tokenizer> loaded;
  const Tokenizer* tokenizer =
      flags.init.empty() ? nullptr
                         : &loaded.emplace(Tokenizer::load(flags.init + "/tokenizer.json"));
  const Corpus corpus(flags.text, tokenizer, flags.length);
  RunOutputs outputs(world, flags);

  int64_t done = 0;
  std::string settings;
  CheckpointState state;
  state.add("model", learner.model());
  state.add("optimizer", learner.training->optimizer(), learner.model());
  state.add("step", done);
  state.add(kSettingsName, settings);
  if (!flags.resume.empty()) load_checkpoint(world, flags.resume, state);
  RunSettings now = static_cast<const RunSettings&>(flags);
  now.text_checksum = fmt::format("{:016x}", corpus.checksum());
  now.model_shape = learner.shape();
  settings = to_text(now);
  if (speaks) {
    if (!corpus.warning().empty()) warn(corpus.warning());
    if (!flags.resume.empty()) warn_of_changes(flags.saved, now);
    outputs.announce();
    introduce(flags, learner.model(), corpus, mesh);
    if (!flags.run.empty() && done > 0) {
      print_now(
          fmt::format("resumed after {} of {} steps from {}\n", done, flags.steps, flags.run));
    }
  }

  const int64_t last = flags.stop_after > 0 ? std::min(flags.stop_after, flags.steps) : flags.steps;
  const nn::WarmupCosine schedule{.warmup = flags.warmup, .steps = flags.steps, .floor = 0.1};
  Progress progress(done, last, flags.batch * flags.length);
  const int64_t resumed_at = done;
  std::optional<preemption::StopRequests> stop;
  if (!flags.save.empty()) stop.emplace(world, done);
  bool is_stopped = false;
  while (done < last) {
    const int64_t step = ++done;
    const Batch batch =
        next_token_batch(flags.in_order ? corpus.consecutive_rows(flags.batch, step)
                                        : corpus.drawn_rows(flags.batch, flags.seed, step));
    const GeneratorState before = generator_state();
    const double loss = learner.training->step(batch, schedule(step));
    if (!std::isfinite(loss)) {
      throw Error(
          fmt::format("the loss is {} at step {}; lower --lr from {}", loss, step, flags.lr));
    }
    if (speaks) {
      progress.report(
          step, loss,
          alone ? std::optional(step_alone(*alone, batch, schedule(step), before)) : std::nullopt);
    }
    if (step == last) break;
    is_stopped = stop && stop->is_agreed_after(step);
    if (is_stopped) break;
    if (flags.save_every > 0 && step % flags.save_every == 0) outputs.save(state);
  }
  // Repeating a finished run must not push its older checkpoints out.
  if (!flags.save.empty() && (flags.run.empty() || done > resumed_at)) {
    outputs.save(state);
    outputs.wait_for_save();
    if (speaks) {
      print_now(fmt::format("{}saved after {} of {} steps in {}\n",
                            is_stopped ? "stopped on request, and " : "", done, flags.steps,
                            flags.save));
    }
  }
  if (is_stopped) return;
  if (!flags.export_to.empty()) outputs.export_model(learner.model());
  const std::string text = sample(learner.model(), mesh, corpus, tokenizer, flags.length);
  if (speaks) print_now("sample:\n" + text + "\n");
}

}  // namespace

int main(int argc, char** argv) {
  TrainFlags flags;
  FlagParser parser(
      "Trains a small byte-level Llama with AdamW, or fine-tunes a model, and ends with a sample.");
  flags.add_to(parser);
  const auto ranks = [&] {
    flags.complete(parser, argc, argv);
    return flags.simulated_ranks();
  };
  return run_with_flags(
      parser, argc, argv, ranks, [&](World& world) { train(world, flags); },
      [&] { return !flags.save.empty(); });
}
