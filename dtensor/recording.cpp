#include "tessera/dtensor/recording.h"

#include <atomic>

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/engine_mode.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/grad_mode.h"

namespace tessera {
namespace detail {
namespace {

// A graph or a tensor may pass from one thread and context to another, so these two count for the
// whole process. Only the order of one rank's own numbers matters.
std::atomic<uint64_t> nodes_made = 0;
std::atomic<int64_t> writes_made = 0;

/// What a node owns that can keep other nodes alive.
struct References {
  std::vector<Edge> operands;
  std::vector<Node::Result> results;
  GradientFunction gradient;
};

}  // namespace

int64_t next_write() { return writes_made.fetch_add(1, std::memory_order_relaxed); }

void Recording::refuse_changed(std::string_view op, const TensorState& state) {
  fail(
      "recompute: {} uses a tensor of shape {} that has changed since the first run; change it "
      "after backward, or pass it as an input",
      op, state.layout.shape());
}

Node::Node(Kind kind, std::string_view name)
    : kind(kind),
      name(name),
      module(RankContext::current().current_module),
      sequence(nodes_made.fetch_add(1, std::memory_order_relaxed)) {}

Node::~Node() {
  // Left to themselves, the nodes of a long chain would destroy each other recursively, through
  // their edges or through the tensors that closures hold. So the outermost one releases all.
  static thread_local std::vector<References>* waiting = nullptr;
  References own{std::move(operands), std::move(results), std::move(gradient)};
  if (waiting != nullptr) {
    waiting->push_back(std::move(own));
    return;
  }
  std::vector<References> queue;
  waiting = &queue;
  own = {};
  while (!queue.empty()) {
    const References next = std::move(queue.back());
    queue.pop_back();
  }
  waiting = nullptr;
}

Node::Result Node::result_like(const DTensor& x) {
  const TensorState& state = state_of(x);
  return {state.mesh, state.layout, state.shard.dtype(), state.captured};
}

std::shared_ptr<Node> Node::leaf(const DTensor& x) {
  auto node = std::make_shared<Node>(Kind::leaf, "leaf");
  node->results.push_back(result_like(x));
  node->given = state_of(x).given;
  return node;
}

Node& add_node(Node::Kind kind, std::string_view name, const Operands& results,
               const Operands& operands) {
  const auto node = std::make_shared<Node>(kind, name);
  node->operands.reserve(operands.size());
  for (const DTensor* operand : operands) {
    node->operands.push_back(operand->defined() ? state_of(*operand).history : Edge());
  }
  for (int i = 0; i < results.size(); ++i) {
    const DTensor& result = *results[i];
    node->results.push_back(Node::result_like(result));
    if (detail::is_inexact(result.dtype())) state_of(result).history = {node, i};
  }
  return *node;
}

Node::Kind kind_of_view(const DTensor& x) {
  using enum Node::Kind;
  const Node* source = state_of(x).history.node.get();
  return source && (source->kind == leaf || source->kind == parameter_view) ? parameter_view : op;
}

DTensor placeholder(const Node::Result& value) {
  DTensor zeros = zeros_view(value.mesh, value.layout, value.dtype);
  state_of(zeros).layout = value.layout;
  state_of(zeros).captured = value.captured;
  return zeros;
}

bool has_floating(const Operands& tensors) {
  return std::ranges::any_of(tensors,
                             [](const DTensor* x) { return detail::is_inexact(x->dtype()); });
}

void refuse_capture(std::string_view op, std::string_view why) {
  const Recording& recording = RankContext::current().state<Recording>();
  const bool is_listed = recording.lists_ops && recording.steers();
  if (recording.capture == nullptr && !is_listed) return;
  const std::string_view called = RankContext::current().state<EngineMode>().composition;
  if (!called.empty()) op = called;
  if (is_listed) fail("find_plan: {} cannot be planned, since {}", op, why);
  fail("capture: {} cannot be captured, since {}", op, why);
}

void note_raw_read(const DTensor& x) {
  // It may depend on what needs gradients even if it has no history, as after `detach`.
  if (detail::is_inexact(x.dtype())) RankContext::current().state<Recording>().has_read_raw = true;
}

}  // namespace detail

namespace {

void record_by_hand(detail::Node::Kind kind, std::string_view name, const Operands& results,
                    const Operands& operands, GradientFunction gradient) {
  detail::refuse_capture(name, "it is written with record; define it as an OpDefinition");
  if (!detail::has_floating(results)) return;
  detail::Node& node = detail::add_node(kind, name, results, operands);
  node.gradient = std::move(gradient);
  // What it has saved has no history.
  node.once_differentiable = true;
}

}  // namespace

SavedTensor::SavedTensor(const DTensor& x) {
  if (!x.defined()) return;
  recipe_ = detail::state_of(x).recipe;
  const auto& saver = RankContext::current().state<detail::Recording>().saver;
  if (!recipe_ && saver) recipe_ = saver(x);
  if (!recipe_) value_ = detail::kept_for_backward(x);
  if (recipe_ && recipe_->was_saved) *recipe_->was_saved = true;
}

DTensor SavedTensor::get() const {
  if (!recipe_) return value_;
  const detail::Uncaptured same_value;
  return recipe_->make();
}

bool should_record(const Operands& operands) {
  const auto needs_grad = [](const DTensor* x) { return x->defined() && x->needs_grad(); };
  return std::ranges::any_of(operands, needs_grad) && is_grad_enabled();
}

void record(std::string_view name, const Operands& results, const Operands& operands,
            GradientFunction gradient) {
  record_by_hand(detail::Node::Kind::op, name, results, operands, std::move(gradient));
}

void record_view(std::string_view name, const Operands& results, const DTensor& operand,
                 GradientFunction gradient) {
  record_by_hand(detail::kind_of_view(operand), name, results, {operand}, std::move(gradient));
}

}  // namespace tessera
