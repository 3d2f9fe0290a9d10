#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tessera/dtensor/detail/site.h"
#include "tessera/search/detail/model_outline.h"

namespace tessera::detail {

/// Names the ops of a model's step, and hands each to a subclass: the search lists them, and a plan
/// steers them.
///
/// An op is named after its anchor, which is the parameter or input that its operands last passed,
/// and after the ops of its own kind on the way from there. Take
///
///   h = linear(x, up)           up/matmul
///   h = gelu(h) * h             up/gelu, then up/mul
///   y = x + linear(h * 2, down) up/mul#2, down/matmul, then down/add
///
/// So a name follows from the flow of data alone. It is the same when ops run in another order, run
/// again in backward or are mixed with those of other models, and ops that no parameter or input
/// reaches have none. Ops side by side may share one.
class Steering : public std::enable_shared_from_this<Steering> {
 public:
  Steering(const ModelOutline& outline, DeviceMesh mesh);
  Steering(const Steering&) = delete;
  Steering& operator=(const Steering&) = delete;
  virtual ~Steering() = default;

  /// Null without a plan.
  static std::shared_ptr<Steering>& of(const nn::Module& model) { return model.steering_; }
  /// Gives the model's parameters their sites.
  void attach(const nn::Module& model, const ModelOutline& outline);

  DTensor input(std::string_view name, const Tensor& whole);

  struct Anchor {
    std::string name;
    /// An input has none.
    int block = -1;
  };

 protected:
  struct Position {
    /// The parameters come first, in the outline's order.
    int anchor = 0;
    /// How many anchors lie on the longest way to it. Of two operands, the later gives the anchor.
    int64_t level = 0;
    /// Whether it is made from parameters alone.
    bool is_weight = false;
    /// How often each op stands on the way from the anchor.
    std::vector<std::pair<std::string_view, int>> counts = {};
    /// How many ops of its block stand on the longest way to it.
    int64_t depth_in_block = 0;
    /// For a subclass to tell tensors apart. It is not inherited.
    int value = -1;
  };

  /// Null for a tensor that this step has not made.
  const Position* position_of(const DTensor& x) const;
  void set_position(const DTensor& x, Position position);
  /// The anchor's name, a slash and the op's, with its number if that is not 1.
  std::string name_of(const Position& position, std::string_view op) const;

  const std::vector<Anchor>& anchors() const { return anchors_; }
  const DeviceMesh& mesh() const { return mesh_; }

  /// Applies the op at `position`, and gives that to its results.
  virtual std::vector<DTensor> run(const OpCall& call, const Position& position) = 0;
  virtual DTensor place(const Tensor& whole, const Position& position) = 0;
  /// The program has redistributed `x`, which is at `position`.
  virtual void follow(const DTensor& x, const DTensor& moved, const Position& position) = 0;

 private:
  class OwnSite;

  Position position_for(const OpCall& call) const;

  DeviceMesh mesh_;
  std::vector<Anchor> anchors_;
  size_t first_input_;
};

}  // namespace tessera::detail
