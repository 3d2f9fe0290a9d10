#pragma once

#include <array>
#include <memory_resource>
#include <queue>
#include <unordered_map>
#include <vector>

#include "tessera/autograd/backward.h"
#include "tessera/autograd/detail/reducer.h"

namespace tessera::detail {

/// One walk from some outputs back to their leaves.
///
/// A node runs when all its consumers have, the latest recorded first. That order depends only on
/// the program, so every rank issues the same collectives in the same order. A leaf is finished as
/// soon as its last contribution is in, so that its gradient need not wait unreduced.
class Pass {
 public:
  struct Output {
    Edge edge;
    DTensor grad;
  };

  /// The gradient in `options` is not read.
  Pass(std::vector<Output> outputs, const BackwardOptions& options);

  void run_to_leaves();
  std::vector<DTensor> run_to(const std::vector<DTensor>& inputs);

  /// `run_to_leaves` in two parts. Where a product has a parameter as an operand, the first leaves
  /// out that gradient, which nothing else waits for. Until the second, the product keeps what it
  /// has saved and the gradient of its result.
  void run_without_weights();
  void run_weights(bool reduces);

 private:
  struct Visit {
    Visit(const Node& node, std::pmr::memory_resource& memory)
        : grads(node.results.size()), pending(node.results.size(), &memory) {}

    int64_t consumers = 0;
    /// Whether it needs gradients, passes them on, and keeps them for the caller.
    bool wanted = false;
    bool runs = false;
    bool captured = false;
    /// The contributions to each result. Pending ones are added up apart from the others, so that
    /// they are reduced once.
    std::vector<DTensor> grads;
    std::pmr::vector<DTensor> pending;
  };

  struct Later {
    bool operator()(const Node* a, const Node* b) const {
      return std::pair(a->kind == Node::Kind::leaf, a->sequence) <
             std::pair(b->kind == Node::Kind::leaf, b->sequence);
    }
  };

  /// A product whose weights have yet to get their gradients.
  struct Deferred {
    Node* node;
    Backward backward;
  };

  /// A new tensor, with the history of `x` only if a graph is wanted.
  DTensor as_result(const DTensor& x) const;
  bool wants(const Edge& edge) { return edge.node && visits_.at(edge.node.get()).wanted; }
  bool is_deferred(const Node& node, const Edge& operand) const;
  void discover();
  void run();
  void run_ready_nodes();
  /// Takes `node` off the consumers of its operands: those that are `deferred`, or the others.
  void release_operands(const Node& node, bool deferred);

  bool is_widened_by_reducer(const Node& node, const Visit& visit, const DTensor& grad) const;
  bool adds_while_widening(Node& node, const DTensor& grad) const;
  void contribute(std::string_view op, const Edge& edge, const DTensor& grad);
  DTensor& total_for(const Edge& edge);
  static void complete(const Node& node, const Node::Result& value, bool captured, DTensor& grad);
  void join_pending(Node& node, Visit& visit);
  void process(Node& node, Visit& visit);
  /// Runs the gradient function for the operands that are `deferred`, or for the others.
  void differentiate(Node& node, Backward backward, bool deferred, bool frees);
  void store(Node& leaf, DTensor grad);

  bool retain_;
  bool reduces_;
  bool creates_graph_;
  bool stores_ = false;
  bool defers_weights_ = false;
  Reducer reducer_;
  std::unordered_map<const GradientUnit*, int64_t> open_leaves_;
  std::vector<Output> outputs_;
  /// The bookkeeping lasts as long as the pass, so it lies together and is freed at once.
  std::array<std::byte, 2048> first_memory_;
  std::pmr::monotonic_buffer_resource memory_{first_memory_.data(), first_memory_.size()};
  std::pmr::vector<Node*> nodes_{&memory_};
  std::pmr::unordered_map<const Node*, Visit> visits_{&memory_};
  std::priority_queue<Node*, std::pmr::vector<Node*>, Later> ready_{&memory_};
  /// Without gradients, if none has arrived.
  std::vector<Deferred> deferred_;
};

}  // namespace tessera::detail
