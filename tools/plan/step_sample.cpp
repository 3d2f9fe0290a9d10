#include "tools/plan/step_sample.h"

#include <algorithm>

#include "tessera/base/detail/held_bytes.h"
#include "tessera/inspect/detail/work_estimator.h"
#include "tessera/models/detail/family.h"

namespace tessera::tools {
namespace {

/// Gathers and reductions run up to two blocks ahead or behind, so that many at each end differ.
constexpr int64_t kEndBlocks = 2;
constexpr int64_t kSampledMicroBatches = 3;

/// Leaves `config` the blocks at its ends, and between them one of each kind. Returns for each
/// block the one that stands for it.
std::vector<int64_t> shorten(models::DecoderConfig& config, const Candidate& candidate) {
  const auto window = [&](int64_t layer) {
    return config.windows.empty() ? std::nullopt : config.windows[layer];
  };
  std::vector<int64_t> kept;
  std::vector<int64_t> stand_ins;
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    // Which blocks are recomputed depends on their numbers, so those must stay as they are.
    const auto stands_for_it = [&](int64_t other) {
      return other >= kEndBlocks && window(other) == window(layer) &&
             config.experts.is_in_layer(other) == config.experts.is_in_layer(layer) &&
             candidate.flags.recompute_every == 1 && !candidate.searched;
    };
    const auto found = layer + kEndBlocks >= config.layers
                           ? kept.end()
                           : std::ranges::find_if(kept, stands_for_it);
    stand_ins.push_back(found - kept.begin());
    if (found == kept.end()) kept.push_back(layer);
  }
  std::vector<std::optional<int64_t>> windows(kept.size());
  std::ranges::transform(kept, windows.begin(), window);
  config.windows = windows;
  std::vector<int64_t> dense_layers;
  for (int64_t layer = 0; layer < std::ssize(kept); ++layer) {
    if (!config.experts.is_in_layer(kept[layer])) dense_layers.push_back(layer);
  }
  config.experts.dense_layers = dense_layers;
  config.layers = std::ssize(kept);
  return stand_ins;
}

}  // namespace

Segment& Segment::operator+=(const Segment& next) {
  seconds += next.seconds;
  waiting_seconds += next.waiting_seconds;
  communication_seconds += next.communication_seconds;
  product_seconds += next.product_seconds;
  peak_bytes = std::max(peak_bytes, added_bytes + next.peak_bytes);
  added_bytes += next.added_bytes;
  return *this;
}

/// What happens outside of any part, such as the loss, counts for the part before it.
class StepSample::Recorder final : public detail::HeldBytesSink {
 public:
  /// `clock` must have been made first, so that it hears of each event first.
  Recorder(StepSample& sample, const detail::WorkEstimator& clock, const Hardware& hardware)
      : sample_(sample), clock_(clock), collective_time_(hardware, 0) {}

  void on_action(const detail::ActionEvent& action) override {
    // The estimate adds a pass that only counts the experts' loads by itself.
    if (!RankContext::current().grad_enabled && sample_.forwards_.empty()) return;
    const bool is_forward = action.name == "forward";
    if (sample_.forwards_.empty()) sample_.resident_bytes_ = held_bytes();
    pass_ =
        &(is_forward ? sample_.forwards_ : sample_.backwards_).emplace_back(sample_.parts_.size());
    part_ = is_forward ? 0 : sample_.parts_.size() - 1;
  }
  void on_action_end() override { pass_ = nullptr; }

  void on_kernel(const detail::KernelEvent& kernel) override {
    const double seconds = elapsed();
    add({.seconds = seconds,
         .product_seconds = kernel.flops > 0 && !kernel.is_attention ? seconds : 0});
  }
  void on_collective(const detail::CollectiveEvent& collective) override {
    add({.communication_seconds = collective_time_.seconds_for(collective)});
  }
  void on_wait(uint64_t /*number*/) override {
    const double seconds = elapsed();
    add({.seconds = seconds, .waiting_seconds = seconds});
  }
  void on_change(int64_t bytes) override {
    add({.added_bytes = bytes, .peak_bytes = std::max<int64_t>(bytes, 0)});
  }

 private:
  double elapsed() { return clock_.now() - std::exchange(before_, clock_.now()); }

  void add(const Segment& event) {
    if (pass_ == nullptr) {
      if (!sample_.forwards_.empty()) sample_.update_ += event;
      return;
    }
    const std::string_view module = RankContext::current().current_module;
    const auto holds_module = [&](const std::string& part) {
      return module.starts_with(part) &&
             (module.size() == part.size() || module[part.size()] == '.');
    };
    const auto found = std::ranges::find_if(sample_.parts_, holds_module);
    if (found != sample_.parts_.end()) part_ = found - sample_.parts_.begin();
    (*pass_)[part_] += event;
  }

  StepSample& sample_;
  const detail::WorkEstimator& clock_;
  detail::CollectiveTime collective_time_;
  double before_ = 0;
  std::vector<Segment>* pass_ = nullptr;
  size_t part_ = 0;
};

StepSample::StepSample(const PlannedJob& job, const Candidate& candidate) {
  Candidate one_stage = candidate;
  one_stage.pp = 1;
  one_stage.micro_batches = candidate.pp > 1
                                ? kSampledMicroBatches
                                : std::min(candidate.micro_batches, kSampledMicroBatches);
  one_stage.flags.regather = candidate.flags.regather.value_or(candidate.pp == 1);
  PlannedJob small = job;
  small.batch = detail::ceil_div(job.batch, candidate.micro_batches) * one_stage.micro_batches;
  stand_ins_ = shorten(small.config, candidate);
  weights_ = count_weights(small.config, candidate.ep);

  const detail::Family& family = detail::family_of(job.config.model_type);
  blocks_ = std::string(family.blocks) + ".";
  parts_ = {std::string(family.embedding)};
  if (!family.positions.empty()) parts_.emplace_back(family.positions);
  for (int64_t layer = 0; layer < small.config.layers; ++layer)
    parts_.push_back(blocks_ + std::to_string(layer));
  parts_.emplace_back(family.final_norm);
  parts_.emplace_back(family.head);

  const auto record = [&](World& world) {
    const detail::WorkEstimator clock(job.hardware, 0);
    const Recorder recorder(*this, clock, job.hardware);
    small.train(world, one_stage);
  };
  dry_run(static_cast<int>(job.ranks / candidate.pp), record, {.hardware = job.hardware});
}

size_t StepSample::part_for(const std::string& module) const {
  const std::string name =
      module.starts_with(blocks_)
          ? blocks_ + std::to_string(stand_ins_.at(std::stoul(module.substr(blocks_.size()))))
          : module;
  return std::ranges::find(parts_, name) - parts_.begin();
}

size_t StepSample::pass_for(Turn turn) const {
  return std::min(static_cast<size_t>(turn), forwards_.size() - 1);
}

Segment StepSample::forward(const std::string& module, Turn turn) const {
  return forwards_.at(pass_for(turn)).at(part_for(module));
}

Segment StepSample::backward(const std::string& module, Turn turn) const {
  return backwards_.at(pass_for(turn)).at(part_for(module));
}

int64_t StepSample::resident_bytes(int64_t weights) const {
  return static_cast<int64_t>(static_cast<double>(resident_bytes_) * static_cast<double>(weights) /
                              static_cast<double>(weights_));
}

Segment StepSample::update(int64_t weights) const {
  Segment scaled = update_;
  const double computing = update_.seconds - update_.waiting_seconds;
  scaled.seconds = update_.waiting_seconds +
                   computing * static_cast<double>(weights) / static_cast<double>(weights_);
  return scaled;
}

}  // namespace tessera::tools
