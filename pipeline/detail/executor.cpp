#include "tessera/pipeline/detail/executor.h"

#include <typeinfo>

#include "tessera/base/detail/events.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"
#include "tessera/collectives/detail/control.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/nn/detail/gatherer.h"
#include "tessera/nn/detail/kept_weights.h"
#include "tessera/nn/detail/layer_error.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/draw_scope.h"
#include "tessera/pipeline/detail/stage_pass.h"
#include "tessera/pipeline/detail/step_gradients.h"

namespace tessera::detail {
namespace {

using nn::PipelineAction;
using nn::PipelineSchedule;

/// What a step needs to know of a model's parameters.
struct StagedModel {
  StagedModel(const nn::Module& model, const PipelineSchedule& schedule) {
    for (const nn::NamedParameter& named : model.distinct_parameters()) {
      const ParameterState& state = *ParameterState::of(named.parameter);
      is_fully_sharded = is_fully_sharded || (state.gatherer && !state.gatherer->stays_whole());
      const StageTag* tag = state.placements.empty() ? nullptr : stage_of(state.mesh);
      if (tag == nullptr) continue;
      if (state.mesh.is_member() && state.stored.defined())
        own.push_back(ParameterState::of(named.parameter));
      whole = tag->whole;
      dim = tag->dim;
      for (const StagePlace place : tag->places) check_place(named.name, *tag, place, schedule);
    }
    if (!whole && schedule.stages() > 1) {
      fail(
          "run_pipeline: the schedule has {} stages, but the model none; call place_stages, or "
          "give a schedule for one rank and stage",
          schedule.stages());
    }
    if (whole && !whole->is_member()) {
      fail("run_pipeline: rank {} is not in {}; ask is_member() first", whole->world().rank(),
           *whole);
    }
  }

  static void check_place(const std::string& name, const StageTag& tag, StagePlace place,
                          const PipelineSchedule& schedule) {
    const int64_t ranks = tag.whole.shape()[tag.dim];
    if (ranks == schedule.ranks() && place.stage < schedule.stages() &&
        schedule.rank_of(place.stage) == place.position) {
      return;
    }
    fail(
        "run_pipeline: {} is in stage {}, on rank {} of {} along \"{}\", but the schedule with its "
        "{} stages on {} ranks does not have that there; make both for the same stages",
        name, place.stage, place.position, ranks, tag.whole.names()[tag.dim], schedule.stages(),
        schedule.ranks());
  }

  std::optional<DeviceMesh> whole;
  int dim = 0;
  bool is_fully_sharded = false;
  /// The parameters of the rank's stages.
  std::vector<std::shared_ptr<ParameterState>> own;
};

/// Ranks with other schedules or micro-batches would wait for messages that never come.
void check_agreement(const DeviceMesh& whole, const PipelineSchedule& schedule,
                     const std::vector<nn::MicroBatch>& parts) {
  uint64_t digest = is_grad_enabled() ? 1 : 0;
  for (const nn::MicroBatch& part : parts) digest = mix(digest, part.rows);
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    for (const auto& [kind, stage, micro_batch] : schedule.actions(rank)) {
      digest = mix(mix(mix(digest, static_cast<uint64_t>(kind)), stage), micro_batch);
    }
  }
  const auto own = static_cast<int64_t>(digest);
  const std::vector<int64_t> ends =
      reduce_numbers("run_pipeline", whole.communicator(), {own, ~own}, ReduceOp::max);
  if (ends[0] != ~ends[1]) {
    fail(
        "run_pipeline: the ranks of {} differ in the schedule, in the micro-batches' rows or in "
        "NoGrad; pass the same on all",
        whole);
  }
}

/// Tells whoever watches that what happens in its scope belongs to an action.
struct WatchedAction {
  explicit WatchedAction(const PipelineAction& action) {
    emit(&EventSink::on_action, {to_string(action.kind), action.stage, action.micro_batch});
  }
  WatchedAction(const WatchedAction&) = delete;
  WatchedAction& operator=(const WatchedAction&) = delete;
  ~WatchedAction() { emit(&EventSink::on_action_end); }
};

class Executor {
 public:
  Executor(const nn::Module& model, const PipelineSchedule& schedule,
           const std::vector<nn::MicroBatch>& parts, const nn::MicroBatchLoss& loss,
           const nn::PipelineOptions& options)
      : model_(model, schedule),
        parts_(parts),
        loss_(loss),
        regathers_(options.regather.value_or(!model_.whole)),
        step_{schedule},
        gradients_(model, model_.whole, model_.dim),
        outlines_(parts.size()) {}

  DTensor run() {
    std::optional<SynchronizedDraws> draws;
    if (model_.whole) {
      refuse_capture("run_pipeline",
                     "each rank runs other ops; capture a model that has no stages");
      check_agreement(*model_.whole, step_.schedule, parts_);
      draws.emplace(*model_.whole);
      connect_stages(*model_.whole);
    }
    first_draw_ = last_draw_ = RankContext::current().generator.draws;
    run_actions();
    RankContext::current().generator.draws = last_draw_;
    if (is_grad_enabled()) gradients_.finish();
    return model_.whole ? total_on(*model_.whole) : total_;
  }

 private:
  void connect_stages(const DeviceMesh& whole) {
    const int last = step_.schedule.stages() - 1;
    step_.last_stage = make_stage_mesh(whole, model_.dim, {{last, step_.schedule.rank_of(last)}});
    Coordinate at = whole.coordinate();
    position_ = static_cast<int>(std::exchange(at[model_.dim], 0));
    if (at.size() > 1) at.erase(model_.dim);
    step_.links.emplace(
        step_.schedule, whole.communicator(MeshDimSet::of(model_.dim)), whole.device(), at,
        [this](int micro_batch) -> const Outline& { return outline_of(micro_batch); },
        is_grad_enabled());
    std::vector<bool>& is_in_step = Staging::current().is_in_step;
    is_in_step.assign(whole.world().size(), false);
    const DeviceMesh own = whole.at(whole.names()[model_.dim], position_);
    for (const int rank : own.ranks()) is_in_step[rank] = true;
  }

  /// Every call starts from the step's count of draws, so the numbers depend on the rows alone.
  StagePass::Function function_for(int micro_batch) {
    return [this, &part = parts_[micro_batch]] {
      RankContext& context = RankContext::current();
      // One micro-batch is the whole batch, so its draws may have any shape.
      const BatchRows own = parts_.size() > 1 ? BatchRows{part.first_row, part.rows} : BatchRows();
      const Scoped<BatchRows> drawing(context.state<Recording>().rows, own);
      context.generator.draws = first_draw_;
      const Scoped<Run> written(Staging::current().earlier_writes,
                                model_.whole ? Run{first_write_, next_write()} : Run());
      DTensor loss = loss_(part);
      last_draw_ = std::max(last_draw_, context.generator.draws);
      return loss;
    };
  }

  const Outline& outline_of(int micro_batch) {
    std::optional<Outline>& outline = outlines_[micro_batch];
    if (!outline) {
      outline = StagePass::outline(step_, function_for(micro_batch));
      gradients_.add_shared_leaves(*outline);
    }
    return *outline;
  }

  void run_actions() {
    std::vector<PipelineAction> actions = step_.schedule.actions(position_);
    if (!is_grad_enabled()) {
      std::erase_if(actions, [](const PipelineAction& action) {
        return action.kind != PipelineAction::Kind::forward;
      });
    }
    std::optional<KeptWeights> weights;
    if (parts_.size() > 1 || !regathers_) weights.emplace(regathers_);
    // A later stage gathers while it waits for its first input, and so delays no other.
    if (step_.schedule.rank_of(0) != position_)
      std::ranges::for_each(model_.own, KeptWeights::prepare);
    for (size_t i = 0; i < actions.size(); ++i) {
      const WatchedAction watched(actions[i]);
      if (step_.links) {
        for (size_t soon = i; soon < std::min(i + 2, actions.size()); ++soon)
          step_.links->expect(actions[soon]);
        step_.links->retire_sends(false);
      }
      run_action(actions[i], i + 1 == actions.size());
    }
    if (!model_.whole || !step_.links) return;
    step_.links->retire_sends(true);
    if (!RankContext::current().is_dry_run) return;
    emit(&EventSink::on_schedule_end, model_.whole->names()[model_.dim],
         step_.schedule.timeline().idle_share);
  }

  void run_action(const PipelineAction& action, bool is_last) try {
    using enum PipelineAction::Kind;
    const auto [kind, stage, micro_batch] = action;
    const Outline* outline = model_.whole ? &outline_of(micro_batch) : nullptr;
    const Scoped<std::optional<int>> running(Staging::current().running,
                                             model_.whole ? std::optional(stage) : std::nullopt);
    StagePass& pass =
        passes_.try_emplace({stage, micro_batch}, step_, stage, micro_batch, outline).first->second;
    // Reductions that are put off follow the last action, and overlap it only if no stage waits for
    // that. Under full sharding they keep whole gradients on every rank.
    const bool reduces = (regathers_ && model_.is_fully_sharded) ||
                         (is_last && (stage == 0 || kind == weight_gradient));
    if (kind == forward) {
      const DTensor loss = pass.forward(function_for(micro_batch));
      if (stage + 1 == step_.schedule.stages()) total_ = total_.defined() ? total_ + loss : loss;
    } else if (kind == weight_gradient) {
      pass.weight_gradient(reduces);
    } else {
      pass.backward(reduces, kind == input_gradient);
    }
    if (kind == backward || kind == weight_gradient || !is_grad_enabled())
      passes_.erase({stage, micro_batch});
  } catch (const Error& error) {
    // An error of a user's type keeps that, for those who catch it.
    if (!model_.whole || (typeid(error) != typeid(Error) && typeid(error) != typeid(LayerError)))
      throw;
    fail("{} (in {})", error.what(), action);
  }

  /// The last stage's sum, replicated on all ranks.
  DTensor total_on(const DeviceMesh& whole) {
    const Scoped<std::string_view> serving(RankContext::current().current_op, "run_pipeline");
    const Outline& outline = outline_of(0);
    const Shape& shape = outline.loss_shape;
    const Tensor own = total_.defined()
                           ? shard_in("run_pipeline", total_,
                                      Layout::replicated(total_.shape(), total_.mesh().shape()))
                                 .reshape(shape)
                                 .to(outline.loss_dtype)
                           : Tensor::empty(shape, outline.loss_dtype, whole.device());
    const int root = step_.schedule.rank_of(step_.schedule.stages() - 1);
    return wrap(whole.communicator(MeshDimSet::of(model_.dim)).broadcast(own, root).wait(), whole,
                Layout::replicated(shape, whole.shape()));
  }

  StagedModel model_;
  const std::vector<nn::MicroBatch>& parts_;
  const nn::MicroBatchLoss& loss_;
  bool regathers_;
  PipelineStep step_;
  StepGradients gradients_;
  /// The rank's own, along the pipeline's mesh dim.
  int position_ = 0;
  int64_t first_write_ = next_write();
  uint64_t first_draw_ = 0;
  uint64_t last_draw_ = 0;
  std::vector<std::optional<Outline>> outlines_;
  /// By stage and micro-batch.
  std::map<std::pair<int, int>, StagePass> passes_;
  DTensor total_;
};

}  // namespace

DTensor execute(const nn::Module& model, const PipelineSchedule& schedule,
                const std::vector<nn::MicroBatch>& parts, const nn::MicroBatchLoss& loss,
                const nn::PipelineOptions& options) {
  return Executor(model, schedule, parts, loss, options).run();
}

}  // namespace tessera::detail
