#include "tessera/pipeline/detail/stage_pass.h"

#include <unordered_set>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/ops/factories.h"

namespace tessera::detail {
namespace {

constexpr std::string_view kCrossingName = "to_stage";

Gradients refuse_gradient(const Backward& /*backward*/) {
  fail(
      "grad: inside run_pipeline a gradient cannot leave its stage; take it with respect to a "
      "tensor that the same stage has computed");
}

/// `x` lies on the ranks of several stages. Each stage gives it its own term of the gradient, as
/// if that were replicated, and the terms are summed at the leaves when the step ends. That is
/// right because gradient functions are linear, and nothing on the way is cut along the stages.
DTensor view_with_own_gradient(const DTensor& x, const DeviceMesh& stage) {
  DTensor y = viewed_on_stage(x, stage);
  if (!should_record({x})) return y;
  const bool is_weight = kind_of_view(x) == Node::Kind::parameter_view;
  add_node(is_weight ? Node::Kind::parameter_view : Node::Kind::redistribution, kCrossingName, {y},
           {x})
      .gradient = [root = x.mesh().root(), stage](const Backward& backward) -> Gradients {
    if (!stage.is_member()) return refuse_gradient(backward);
    const DTensor& grad = backward.grad();
    const Layout layout = lift(grad.layout(), grad.mesh(), stage);
    return {wrap(state_of(grad).shard, root,
                 across_stage_dim(layout, stage_of(stage)->dim, root.shape()))};
  };
  return y;
}

std::unordered_set<Node*> nodes_behind(const std::vector<std::shared_ptr<Node>>& ends) {
  std::unordered_set<Node*> reached;
  std::vector<Node*> open;
  open.reserve(ends.size());
  for (const std::shared_ptr<Node>& end : ends) open.push_back(end.get());
  while (!open.empty()) {
    Node* node = open.back();
    open.pop_back();
    if (node == nullptr || !reached.insert(node).second) continue;
    for (const Edge& edge : node->operands) open.push_back(edge.node.get());
  }
  return reached;
}

[[noreturn]] void refuse_other_run(const std::string& difference) {
  fail(
      "run_pipeline: {}; the function must do the same in each of its calls for a micro-batch, and "
      "a shape that depends on values cannot leave its stage",
      difference);
}

}  // namespace

Outline StagePass::outline(PipelineStep& step, const Function& function) {
  const Scoped<std::optional<int>> passing(Staging::current().running, Staging::kNoStage);
  StagePass pass(step, Staging::kNoStage, 0, nullptr);
  const uint64_t first_sequence = Node(Node::Kind::leaf, {}).sequence;
  const DTensor loss = pass.run(function);
  pass.check_hooks();
  const std::unordered_set<Node*> reached = nodes_behind({state_of(loss).history.node});
  Outline outline{.loss_shape = loss.shape(), .loss_dtype = loss.dtype()};
  for (auto& [number, made] : pass.made_) {
    made.crossing.has_gradient = reached.contains(made.arrival.get());
    outline.crossings.push_back(made.crossing);
  }
  for (Node* node : reached) {
    if (node->kind != Node::Kind::leaf && node->sequence < first_sequence) {
      fail(
          "run_pipeline: the loss depends on a tensor with a history from before the function's "
          "call, which the first micro-batch's backward would free; compute it inside, or detach "
          "it");
    }
    if (node->kind != Node::Kind::leaf || !is_on_all_stages(node->results[0].mesh)) continue;
    outline.shared_leaves.push_back(node->shared_from_this());
  }
  return outline;
}

void StagePass::check_hooks() const {
  std::map<const Node*, int> first_stage;
  const auto has_hooks = [](const Node::Result& value) { return !value.hooks.empty(); };
  for (const auto& [stage, ends] : viewed_) {
    for (const Node* node : nodes_behind(ends)) {
      if (std::ranges::none_of(node->results, has_hooks)) continue;
      if (first_stage.emplace(node, stage).second) continue;
      fail(
          "run_pipeline: a tensor of the shape {} has a hook, which would see the gradients of "
          "stages {} and {} apart; change its grad() after the step",
          node->results[0].layout.shape(), first_stage[node], stage);
    }
  }
}

DTensor StagePass::run(const Function& function) {
  std::optional<Scoped<Staging::Mover>> moving;
  if (step_.last_stage) {
    moving.emplace(Staging::current().mover,
                   [this](const DTensor& x, const DeviceMesh& stage) { return move(x, stage); });
  }
  DTensor loss = function();
  if (!loss.defined() || loss.numel() != 1) {
    fail("run_pipeline: the function returned {}; return the micro-batch's loss, as one element",
         loss.defined() ? text("the shape {}", loss.shape()) : "an undefined tensor");
  }
  if (is_grad_enabled() && !loss.needs_grad()) {
    fail(
        "run_pipeline: the loss was not computed from a tensor with requires_grad(); call it under "
        "NoGrad if no gradients are wanted");
  }
  if (!step_.last_stage) return loss;
  loss = to_stage(loss, *step_.last_stage);
  if (stage_of(loss.mesh()) == nullptr) {
    fail(
        "run_pipeline: the loss is on {}, but the model on {}; return a tensor that the model has "
        "made",
        loss.mesh(), whole_mesh_of(*step_.last_stage));
  }
  return loss;
}

DTensor StagePass::forward(const Function& function) {
  const DTensor loss = run(function);
  moved_.clear();
  if (outline_ != nullptr && made_.size() != outline_->crossings.size()) {
    refuse_other_run(text("{} tensors went between stages, and in an earlier call {}", made_.size(),
                          outline_->crossings.size()));
  }
  std::erase_if(made_, [&](const auto& entry) {
    const Crossing& crossing = outline_->crossings[entry.first];
    return !crossing.has_gradient || (crossing.from != stage_ && crossing.to != stage_);
  });
  for (auto& [number, made] : made_) {
    if (made.crossing.from == stage_) {
      made.arrival.reset();
      continue;
    }
    made.source = {};
    made.arrival->operands.clear();
    made.arrival->gradient = [&kept = made.gradient](const Backward& backward) {
      kept = backward.grad();
      return Gradients();
    };
  }
  if (stage_ + 1 == step_.schedule.stages()) loss_ = loss;
  return loss.detach();
}

void StagePass::check_place(const StageTag& tag) const {
  const nn::PipelineSchedule& schedule = step_.schedule;
  const auto [stage, position] = tag.places[0];
  if (tag.whole == whole_mesh_of(*step_.last_stage) && stage < schedule.stages() &&
      schedule.rank_of(stage) == position) {
    return;
  }
  fail(
      "run_pipeline: stage {} is on rank {} of {}, which is not where the schedule with its {} "
      "stages has it; make both for the same stages",
      stage, position, tag.whole, schedule.stages());
}

DTensor StagePass::move(const DTensor& x, const DeviceMesh& stage) {
  const StageTag& target = *stage_of(stage);
  check_place(target);
  if (is_on_all_stages(x.mesh())) {
    if (outline_ == nullptr && should_record({x})) {
      viewed_[target.stage()].push_back(state_of(x).history.node);
    }
    return view_with_own_gradient(x, stage);
  }
  Moved& known = moved_[{&state_of(x), target.stage()}];
  if (!known.copy.defined() || known.version != state_of(x).version ||
      state_of(known.copy).version != -1 || known.copy.needs_grad() != should_record({x})) {
    known = {x, state_of(x).version, cross(x, stage)};
  }
  return known.copy;
}

void StagePass::check_outlined(int number, const Crossing& crossing) const {
  const auto described = [](const Crossing& some) {
    return text("{}{} from stage {} to {}", some.dtype, some.layout, some.from, some.to);
  };
  if (number >= std::ssize(outline_->crossings)) {
    refuse_other_run(text("it sends {}, which an earlier call did not", described(crossing)));
  }
  const Crossing& outlined = outline_->crossings[number];
  if (outlined.from != crossing.from || outlined.to != crossing.to ||
      outlined.layout != crossing.layout || outlined.dtype != crossing.dtype) {
    refuse_other_run(text("it sends {}, where an earlier call sent {}", described(crossing),
                          described(outlined)));
  }
}

DTensor StagePass::cross(const DTensor& x, const DeviceMesh& stage) {
  check_place(*stage_of(x.mesh()));
  const Crossing crossing{stage_of(x.mesh())->stage(), stage_of(stage)->stage(),
                          layout_on_stage(x, stage), x.dtype()};
  if (crossing.from > crossing.to) {
    fail(
        "run_pipeline: a tensor of stage {} is used in the earlier stage {}; list the stages in "
        "the order of the forward pass, and a module that runs twice in both of its stages",
        crossing.from, crossing.to);
  }
  // Within one stage, it only joins those that stand in for the stage's tensors.
  const bool travels = crossing.from < crossing.to;
  const StageLinks::Message message{micro_batch_, static_cast<int>(made_.size()), false};
  if (travels && outline_ != nullptr) check_outlined(message.crossing, crossing);
  if (travels && crossing.from == stage_) step_.links->send(message, crossing, state_of(x).shard);
  DTensor y = travels && crossing.to == stage_
                  ? wrap(step_.links->take(message), stage, crossing.layout)
                  : without_data(stage, crossing.layout, crossing.dtype);
  if (should_record({x}))
    add_node(Node::Kind::op, kCrossingName, {y}, {x}).gradient = refuse_gradient;
  if (travels)
    made_.emplace(message.crossing, Made{crossing, state_of(x).history, state_of(y).history.node});
  return y;
}

void StagePass::backward(bool reduces, bool defers_weights) {
  std::vector<Pass::Output> outputs;
  if (loss_.defined()) outputs.push_back({state_of(loss_).history, ones_like(loss_)});
  loss_ = {};
  for (const auto& [number, made] : made_) {
    if (made.crossing.from != stage_) continue;
    const DeviceMesh mesh = made.source.node->results[made.source.result].mesh.root();
    const Tensor shard = step_.links->take({micro_batch_, number, true});
    outputs.push_back({made.source, wrap(shard, mesh, made.crossing.layout.reduced())});
  }
  pass_.emplace(std::move(outputs), BackwardOptions{.reduce_gradients = reduces});
  defers_weights ? pass_->run_without_weights() : pass_->run_to_leaves();
  for (const auto& [number, made] : made_) {
    if (made.crossing.to != stage_) continue;
    const Node::Result& value = made.arrival->results[0];
    const DTensor gradient =
        made.gradient.defined() ? made.gradient : zeros_view(value.mesh, value.layout, value.dtype);
    step_.links->send({micro_batch_, number, true}, made.crossing, state_of(gradient).shard);
  }
  made_.clear();
}

void StagePass::weight_gradient(bool reduces) {
  if (pass_) pass_->run_weights(reduces);
}

}  // namespace tessera::detail
