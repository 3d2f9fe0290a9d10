#include "tessera/dtensor/recording.h"

#include <atomic>

#include "tessera/base/detail/format.h"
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

std::shared_ptr<Node> Node::leaf(const DTensor& x) {
  auto node = std::make_shared<Node>(Kind::leaf, "leaf");
  node->results.push_back({x.mesh(), x.layout(), x.dtype()});
  node->given = state_of(x).given;
  return node;
}

void record_as(Node::Kind kind, std::string_view name, const Operands& results,
               const Operands& operands, GradientFunction gradient) {
  const auto node = std::make_shared<Node>(kind, name);
  node->gradient = std::move(gradient);
  for (const DTensor* operand : operands) {
    node->operands.push_back(operand->defined() ? state_of(*operand).history : Edge());
  }
  for (int i = 0; i < results.size(); ++i) {
    const DTensor& result = *results[i];
    node->results.push_back({result.mesh(), result.layout(), result.dtype()});
    if (is_floating(result.dtype())) state_of(result).history = {node, i};
  }
}

}  // namespace detail

using Kind = detail::Node::Kind;

SavedTensor::SavedTensor(const DTensor& x) {
  if (!x.defined()) return;
  recipe_ = detail::state_of(x).recipe;
  const auto& saver = RankContext::current().state<detail::Recording>().saver;
  if (!recipe_ && saver) recipe_ = saver(x);
  if (!recipe_) value_ = detail::kept_for_backward(x);
  if (recipe_ && recipe_->was_saved) *recipe_->was_saved = true;
}

DTensor SavedTensor::get() const { return recipe_ ? recipe_->make() : value_; }

bool should_record(const Operands& operands) {
  const auto needs_grad = [](const DTensor* x) { return x->defined() && x->needs_grad(); };
  return std::any_of(operands.begin(), operands.end(), needs_grad) && is_grad_enabled();
}

void record(std::string_view name, const Operands& results, const Operands& operands,
            GradientFunction gradient) {
  detail::record_as(Kind::op, name, results, operands, std::move(gradient));
}

void record_view(std::string_view name, const Operands& results, const DTensor& operand,
                 GradientFunction gradient) {
  const detail::Node* source = detail::state_of(operand).history.node.get();
  const bool of_parameter =
      source && (source->kind == Kind::leaf || source->kind == Kind::parameter_view);
  detail::record_as(of_parameter ? Kind::parameter_view : Kind::op, name, results, {operand},
                    std::move(gradient));
}

}  // namespace tessera
