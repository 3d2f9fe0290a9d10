// tessera-train: trains a small Llama on the bytes of a text, or fine-tunes a downloaded model.

#include <chrono>
#include <cmath>
#include <utility>

#include <fmt/core.h>

#include "tessera/checkpoint/checkpoint.h"
#include "tessera/launch/stop_requests.h"
#include "tessera/moe/load_balancing.h"
#include "tessera/nn/schedule.h"
#include "tessera/ops/random.h"

#include "tools/common/command_line.h"
#include "tools/train/batches.h"
#include "tools/train/learner.h"
#include "tools/train/metrics.h"
#include "tools/train/progress.h"
#include "tools/train/run_outputs.h"
#include "tools/train/searched_plan.h"

namespace {

using namespace tessera;
using namespace tessera::tools;

/// All ranks make the same calls.
class TrainingRun {
 public:
  /// Reads and checks all input before it reads a weight.
  TrainingRun(World& world, const TrainFlags& flags)
      : world_(world),
        flags_(flags),
        speaks_(world.rank() == 0),
        tokens_{.batch = flags.batch, .length = flags.length, .vocabulary = 256} {
    if (!flags.chooses_mesh())
      mesh_ = DeviceMesh(world, flags.mesh_dims(), {.device = flags.device});
    if (!flags.init.empty()) open_model_folder();
    if (flags.steps > 0) batches_.emplace(flags, tokens_);
    if (!flags.eval.empty()) evaluation_.emplace(flags, tokens_);
    outputs_.emplace(world, flags, folder_);
    if (flags.has_searched_plan()) plan_ = searched_plan(world, flags, folder_);
    if (flags.chooses_mesh())
      mesh_ = DeviceMesh(world, plan_->mesh_dims(), {.device = flags.device});
    if (flags.compare && speaks_) alone_.emplace(flags, folder_, mesh_.local());
    learner_.emplace(flags, folder_, mesh_, plan_);
    if (learner_->trainer) {
      state_.add("model", learner_->model);
      state_.add("optimizer", learner_->trainer->optimizer(), learner_->model);
      state_.add("step", done_);
      state_.add(kSettingsName, settings_);
    }
    if (!flags.resume.empty()) load_checkpoint(world, flags.resume, state_);
    // A run that only evaluates a checkpoint must not cut off that run's metrics.
    if (speaks_)
      metrics_.emplace(world.is_dry_run() ? "" : flags.metrics,
                       flags.steps == 0 ? INT64_MAX : done_);
    if (speaks_) introduce();
  }

  void run() {
    const int64_t resumed_at = done_;
    // A finished run's metrics have this evaluation already.
    if (done_ == 0 || done_ >= last_step()) evaluate(done_ == 0 || flags_.steps == 0);
    const bool is_stopped = take_steps();
    // Repeating a finished run must not push its older checkpoints out.
    if (!flags_.save.empty() && (flags_.run.empty() || done_ > resumed_at)) {
      save();
      outputs_->wait_for_save();
      say(fmt::format("{}saved after {} of {} steps in {}\n",
                      is_stopped ? "stopped on request, and " : "", done_, flags_.steps,
                      flags_.save));
    }
    if (is_stopped) return;
    outputs_->export_model(learner_->model);
    if (speaks_) print_now(metrics_->plot());
    if (batches_) show_sample();
  }

 private:
  void say(const std::string& text) const {
    if (speaks_) print_now(text);
  }

  void open_model_folder() {
    folder_.emplace(flags_.init);
    if (flags_.length > folder_->config.context) {
      throw Error(fmt::format("--length {} is more than the model's context, {}", flags_.length,
                              folder_->config.context));
    }
    tokens_ = folder_->data_options(flags_.batch, flags_.length);
  }

  RunSettings current_settings() const {
    RunSettings now = static_cast<const RunSettings&>(flags_);
    if (batches_) batches_->describe(now);
    now.model_shape = to_string(learner_->model.config());
    return now;
  }

  void introduce() const {
    const models::Decoder& model = learner_->model;
    int64_t weights = 0;
    for (const nn::NamedParameter& named : model.distinct_parameters())
      weights += numel(named.parameter.shape());
    int64_t trained = 0;
    for (const DTensor& parameter : model.parameters()) trained += parameter.numel();
    if (batches_) {
      std::ranges::for_each(flags_.warnings, warn);
      std::ranges::for_each(batches_->warnings, warn);
      if (!flags_.resume.empty()) warn_of_changes(flags_.saved, current_settings());
      outputs_->announce();
    }
    const models::DecoderConfig& config = model.config();
    say(fmt::format(
        "{} of {} weights{}{}, in batches of {}x{}, on {} {}\n",
        folder_
            ? flags_.init
            : fmt::format("A {} ({}/{} heads, {}hidden {})",
                          flags_.experts > 0 ? "Mixtral" : "Llama", config.heads, config.kv_heads,
                          flags_.experts > 0 ? fmt::format("{} of {} experts, ", flags_.top_experts,
                                                           flags_.experts)
                                             : "",
                          config.hidden),
        weights, flags_.lora > 0 ? fmt::format(" ({} in adapters)", trained) : "",
        batches_ ? " on " + batches_->size_in_words() : "", flags_.batch, flags_.length,
        find_launcher() ? "the" : "a simulated", to_string(mesh_)));
    if (plan_) say(to_string(*plan_) + "\n");
    if (!flags_.run.empty() && done_ > 0)
      say(fmt::format("resumed after {} of {} steps from {}\n", done_, flags_.steps, flags_.run));
  }

  int64_t last_step() const {
    return flags_.stop_after > 0 ? std::min(flags_.stop_after, flags_.steps) : flags_.steps;
  }

  /// Returns whether a request stopped them.
  bool take_steps() {
    const int64_t last = last_step();
    Progress progress(done_, last, flags_.batch * flags_.length);
    std::optional<preemption::StopRequests> stop;
    if (!flags_.save.empty()) stop.emplace(world_, done_);
    while (done_ < last) {
      take_step(progress);
      if (done_ == flags_.steps || (flags_.eval_every > 0 && done_ % flags_.eval_every == 0))
        evaluate();
      if (done_ == last) break;
      if (stop && stop->is_agreed_after(done_)) return true;
      if (flags_.save_every > 0 && done_ % flags_.save_every == 0) save();
    }
    return false;
  }

  void take_step(Progress& progress) {
    const auto start = std::chrono::steady_clock::now();
    const Batch batch = batches_->batch_of(++done_);
    const double lr_factor =
        nn::WarmupCosine{.warmup = flags_.warmup, .steps = flags_.steps, .floor = 0.1}(done_);
    const GeneratorState before = generator_state();
    const double loss = learner_->trainer->step(batch, lr_factor).item<double>();
    if (!std::isfinite(loss))
      throw Error(
          fmt::format("the loss is {} at step {}; lower --lr from {}", loss, done_, flags_.lr));
    const moe::Loads loads = moe::take_loads(learner_->model);
    const std::optional<double> imbalance =
        loads.empty() ? std::nullopt : std::optional(moe::imbalance(loads));
    if (!speaks_) return;
    warn_of_cut_example(batches_->longest());
    metrics_->add_step(
        done_, loss, flags_.lr * lr_factor,
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(), imbalance);
    std::optional<double> on_one_rank;
    if (alone_) {
      // It gets the random numbers that the mesh's step had.
      const GeneratorState after = generator_state();
      set_generator_state(before);
      on_one_rank = alone_->trainer->step(batch, lr_factor).item<double>();
      set_generator_state(after);
    }
    progress.report(done_, loss, on_one_rank, imbalance);
  }

  void warn_of_cut_example(int64_t length) {
    if (length <= flags_.length || std::exchange(has_warned_of_cut_, true)) return;
    warn(
        fmt::format("an example needs a --length of {}, so it is cut into pieces of {} tokens that "
                    "do not see each other; a completion then loses its prompt",
                    length, flags_.length));
  }

  void evaluate(bool is_recorded = true) {
    if (!evaluation_) return;
    const models::Evaluation result = evaluation_->evaluate(learner_->model);
    if (!speaks_) return;
    warn_of_cut_example(evaluation_->longest());
    Progress::print_line(
        fmt::format("eval after step {}: loss {:.6f}, perplexity {:.4f}, on {} tokens", done_,
                    result.loss(), result.perplexity(), result.labels));
    if (is_recorded) metrics_->add_evaluation(done_, result);
  }

  void save() {
    settings_ = to_text(current_settings());
    outputs_->save(state_);
  }

  void show_sample() {
    // The model has seen no longer rows.
    const int64_t longest = std::min<int64_t>(flags_.length + 1, tokens_.tokenizer ? 48 : 256);
    const int64_t opening = std::max<int64_t>(longest / 8, 1);
    const std::vector<int64_t> start = batches_->opening(opening);
    say("sample:\n" +
        learner_->sample(start, std::min(longest - opening, flags_.length + 1 - std::ssize(start)),
                         tokens_) +
        "\n");
  }

  World& world_;
  const TrainFlags& flags_;
  bool speaks_;
  DeviceMesh mesh_;
  std::optional<search::Plan> plan_;
  std::optional<models::ModelFolder> folder_;
  /// How text becomes the model's tokens.
  models::JsonlOptions tokens_;
  std::optional<TrainingBatches> batches_;
  std::optional<EvaluationSet> evaluation_;
  std::optional<Learner> alone_;
  std::optional<Learner> learner_;
  std::optional<Metrics> metrics_;
  int64_t done_ = 0;
  bool has_warned_of_cut_ = false;
  std::string settings_;
  CheckpointState state_;
  std::optional<RunOutputs> outputs_;
};

}  // namespace

int main(int argc, char** argv) {
  TrainFlags flags;
  FlagParser parser(
      "Trains a small byte-level Llama with AdamW, or fine-tunes or evaluates a model.");
  flags.add_to(parser);
  const auto ranks = [&] {
    flags.complete(parser, argc, argv);
    return flags.simulated_ranks();
  };
  return run_with_flags(
      parser, argc, argv, ranks, [&](World& world) { TrainingRun(world, flags).run(); },
      [&] { return !flags.save.empty(); });
}
