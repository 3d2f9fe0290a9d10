#include "tools/plan/estimate.h"

#include <algorithm>

#include "tessera/models/detail/family.h"
#include "tessera/models/plans.h"
#include "tessera/nn/detail/parameter_state.h"
#include "tessera/pipeline/schedule.h"

namespace tessera::tools {
namespace {

using nn::PipelineAction;

/// The segments of one stage's actions, as the executor runs them.
class StageCosts {
 public:
  StageCosts(const nn::StagePlan& plan, int stage, const StepSample& sample,
             const Candidate& candidate)
      : last_(candidate.micro_batches - 1),
        is_staged_(candidate.pp > 1),
        stage_(stage),
        gathers_ahead_(stage % candidate.pp > 0) {
    using enum StepSample::Turn;
    for (const StepSample::Turn turn : {first, middle, last}) {
      Passes& passes = turn == first ? first_pass_ : turn == middle ? middle_pass_ : last_pass_;
      for (const std::string& module : plan[stage]) passes.forward += sample.forward(module, turn);
      for (size_t left = plan[stage].size(); left > 0; --left)
        passes.backward += sample.backward(plan[stage][left - 1], turn);
    }
    // In the sample a neighbour frees some of what a part makes; a stage frees all that it holds.
    if (is_staged_) middle_pass_.backward.added_bytes = -middle_pass_.forward.added_bytes;
  }

  /// The known schedules take a stage's micro-batches in their order.
  Segment of(const PipelineAction& action) const {
    const Passes& passes = action.micro_batch == 0                      ? first_pass_
                           : action.micro_batch == last_ && !is_staged_ ? last_pass_
                                                                        : middle_pass_;
    // Without stages, the memory of the last pass is that of all after the second, which may still
    // add the buffers of reductions.
    if (!is_staged_ && action.micro_batch > 1 && action.micro_batch < last_) {
      Segment segment =
          action.kind == PipelineAction::Kind::forward ? passes.forward : passes.backward;
      segment.added_bytes = segment.peak_bytes = 0;
      return segment;
    }
    if (action.kind == PipelineAction::Kind::forward) {
      Segment segment = gathers_ahead_ ? middle_pass_.forward : passes.forward;
      segment.added_bytes = passes.forward.added_bytes;
      segment.peak_bytes = passes.forward.peak_bytes;
      return segment;
    }
    Segment segment = passes.backward;
    if (action.kind == PipelineAction::Kind::backward) return segment;
    // The weights' gradients are products as large as the forward's.
    const double weights =
        std::min(passes.forward.product_seconds, segment.seconds - segment.waiting_seconds);
    if (action.kind == PipelineAction::Kind::input_gradient) {
      return {.seconds = segment.seconds - weights,
              .waiting_seconds = segment.waiting_seconds,
              .peak_bytes = segment.peak_bytes};
    }
    return {
        .seconds = weights, .added_bytes = segment.added_bytes, .peak_bytes = segment.peak_bytes};
  }

  /// What the reduction of its gradients adds after the rank's actions. The first stage's overlaps
  /// its last backward.
  Segment reduction() const {
    if (!is_staged_) return {};
    const Segment& with = last_pass_.backward;
    const Segment& without = middle_pass_.backward;
    const double seconds =
        std::max(stage_ == 0 ? with.seconds - without.seconds
                             : with.communication_seconds - without.communication_seconds,
                 0.0);
    return {.seconds = seconds, .waiting_seconds = seconds, .peak_bytes = with.peak_bytes};
  }

  int64_t activation_bytes() const { return last_pass_.forward.added_bytes; }

 private:
  struct Passes {
    Segment forward;
    Segment backward;
  };

  int64_t last_;
  bool is_staged_;
  int stage_;
  bool gathers_ahead_;
  Passes first_pass_;
  Passes middle_pass_;
  Passes last_pass_;
};

}  // namespace

const Estimate::Rank& Estimate::fullest() const {
  return *std::ranges::max_element(ranks, {}, &Rank::peak_bytes);
}

double Estimate::waiting_share() const {
  double computing = 0;
  for (const Rank& rank : ranks) computing += rank.computing_seconds;
  return std::max(1 - computing / static_cast<double>(ranks.size()) / seconds, 0.0);
}

Estimator::Estimator(const PlannedJob& job) : job_(job) {
  const models::Decoder model(job.config);
  std::map<const detail::ParameterState*, int> numbers;
  for (const auto& [name, module] : model.named_modules()) {
    for (const nn::NamedParameter& named : module->named_parameters()) {
      const auto number =
          numbers.emplace(detail::ParameterState::of(named.parameter).get(), numbers.size()).first;
      weights_[name][number->second] = named;
    }
  }
}

const nn::StagePlan& Estimator::stages_for(const Candidate& candidate) const {
  models::DecoderConfig config = job_.config;
  candidate.flags.apply_to(config);
  ParallelFlags recomputation;
  recomputation.recompute = config.recompute;
  recomputation.recompute_every = config.recompute_every;
  recomputation.recompute_cheap_ops = config.recompute_cheap_ops_only;
  const std::lock_guard lock(mutex_);
  nn::StagePlan& plan = plans_[{candidate.stages(), recomputation.text()}];
  if (plan.empty())
    plan =
        models::stage_plan(config, candidate.stages(), {job_.length, job_.bfloat16, job_.hardware});
  return plan;
}

double Estimator::transfer_seconds(const Candidate& candidate, double bytes) const {
  if (candidate.pp == 1) return 0;
  const CostModel prices = cost_model_of(job_.hardware);
  const Link& link =
      job_.ranks > job_.hardware.ranks_per_host ? prices.between_hosts : prices.within_host;
  return link.latency + bytes / link.bandwidth;
}

Estimate Estimator::estimate(const Candidate& candidate, const StepSample& sample) const {
  const nn::StagePlan& plan = stages_for(candidate);
  const auto pp = static_cast<int>(candidate.pp);
  const auto schedule = nn::PipelineSchedule::named(pp > 1 ? candidate.flags.schedule : "1f1b", pp,
                                                    static_cast<int>(candidate.micro_batches),
                                                    candidate.stages() / pp);
  const std::string blocks = std::string(detail::family_of(job_.config.model_type).blocks) + ".";
  Estimate estimate{.ranks = std::vector<Estimate::Rank>(pp)};
  std::vector<StageCosts> stages;
  std::vector<std::map<int, int64_t>> held(pp);
  std::map<int, int64_t> distinct;
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    stages.emplace_back(plan, stage, sample, candidate);
    for (const std::string& module : plan[stage]) {
      for (const auto& [number, named] : weights_.at(module)) {
        distinct[number] = held[schedule.rank_of(stage)][number] =
            weights_on_a_rank(named.parameter.shape(), named.role, candidate.ep);
      }
      estimate.ranks[schedule.rank_of(stage)].blocks += module.starts_with(blocks) ? 1 : 0;
    }
  }

  // A searched plan is taken to spread the tokens evenly.
  const int64_t rows = detail::ceil_div(job_.batch, candidate.micro_batches);
  const auto tokens = candidate.searched
                          ? detail::ceil_div(rows * job_.length, candidate.dp)
                          : detail::ceil_div(rows, candidate.replicas()) *
                                detail::ceil_div(job_.length, candidate.cp * candidate.tp);
  const auto stream_bytes =
      static_cast<double>(tokens * job_.config.width * (job_.bfloat16 ? 2 : 4));
  const nn::PipelineTimeline timeline = schedule.timeline(
      [&](const PipelineAction& action) { return stages[action.stage].of(action).seconds; },
      transfer_seconds(candidate, stream_bytes));

  // Clipping makes all ranks wait for the last gradient, and the step ends with the last update.
  double slowest_update = 0;
  double slowest_forwards = 0;
  int64_t tied_weights = 0;
  for (const auto& [number, count] : distinct) tied_weights -= count;
  for (int rank = 0; rank < pp; ++rank) {
    int64_t weights = 0;
    for (const auto& [number, count] : held[rank]) weights += count;
    tied_weights += weights;
    Segment reductions;
    for (int stage = rank; stage < schedule.stages(); stage += pp)
      reductions += stages[stage].reduction();
    estimate.seconds =
        std::max(estimate.seconds, timeline.by_rank[rank].back().end + reductions.seconds);
    slowest_update = std::max(slowest_update, sample.update(weights).seconds);
    Segment all;
    Segment forwards;
    for (const PipelineAction& action : schedule.actions(rank)) {
      const Segment segment = stages[action.stage].of(action);
      all += segment;
      if (action.kind == PipelineAction::Kind::forward && job_.counts_loads_first(candidate))
        forwards += segment;
    }
    slowest_forwards = std::max(slowest_forwards, forwards.seconds);
    all += reductions;
    all += sample.update(weights);
    Estimate::Rank& own = estimate.ranks[rank];
    own.computing_seconds =
        all.seconds - all.waiting_seconds + forwards.seconds - forwards.waiting_seconds;
    own.peak_bytes = sample.resident_bytes(weights) + all.peak_bytes;
    own.fixed_bytes =
        own.peak_bytes - schedule.peak_activations(rank) * stages[rank].activation_bytes();
  }
  // A pass that counts the loads fills the pipeline once more.
  const auto passes = static_cast<double>(candidate.micro_batches * candidate.stages()) / pp;
  estimate.seconds += slowest_update + slowest_forwards * (1 + (pp - 1) / passes);
  // A stored weight and its two moments are resident, and its gradient is as large as one of them.
  if (tied_weights > 0) {
    estimate.seconds +=
        transfer_seconds(candidate, static_cast<double>(sample.resident_bytes(tied_weights)) / 3);
  }
  return estimate;
}

}  // namespace tessera::tools
