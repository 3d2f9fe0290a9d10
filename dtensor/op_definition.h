#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tessera/dtensor/op.h"
#include "tessera/dtensor/op_attributes.h"

namespace tessera {
namespace detail {
class AnyOp;
struct RecordedOp;
}  // namespace detail

/// The operands of one application of an op. They may be temporaries, so do not keep it.
class OpOperands : public Operands {
 public:
  struct Reference {
    Reference(const DTensor& x) : tensor(&x) {}
    const DTensor* tensor;
  };

  OpOperands(std::initializer_list<Reference> tensors) : Operands({}) {
    for (const Reference x : tensors) push_back(x.tensor);
  }
  OpOperands(const std::vector<DTensor>& tensors) : Operands(tensors) {}
  OpOperands(const Operands& operands) : Operands(operands) {}
};

/// What a kernel returns: this rank's shard of the only result, or of each.
class OpShards {
 public:
  OpShards(Tensor shard) : first_(std::move(shard)) {}
  /// The first result's, not yet filled.
  explicit OpShards(const Call& call) : first_(call.empty()) {}
  OpShards(std::vector<Tensor> shards) : several_(std::move(shards)) {}
  OpShards(std::initializer_list<Tensor> shards) : several_(shards) {}

  int size() const { return several_ ? static_cast<int>(several_->size()) : 1; }
  Tensor& operator[](int result) { return several_ ? (*several_)[result] : first_; }

 private:
  Tensor first_;
  std::optional<std::vector<Tensor>> several_;
};

/// What an op's gradient function is given.
class OpBackward {
 public:
  /// The gradient of a result; zeros for one that nothing used, which `has_grad` tells.
  const DTensor& grad(int result = 0) const { return backward_.grads.at(result); }
  const std::vector<DTensor>& grads() const { return backward_.grads; }
  bool has_grad(int result) const;
  /// How many operands there were, and whether one's gradient is wanted.
  int operands() const { return static_cast<int>(backward_.needs.size()); }
  bool needs(int operand) const { return backward_.needs.at(operand); }

  /// A value from the forward call, which the definition's `uses` must list. Under `create_graph`
  /// it has its history.
  DTensor operand(int operand) const;
  DTensor result(int result = 0) const;

  /// These two keep no data alive, and serve for every operand: its shape, and zeros of uint8 that
  /// are cut like it.
  const Shape& shape(int operand) const;
  DTensor like(int operand) const;

  /// The same in the form that `record` gives.
  const Backward& plain() const { return backward_; }

 private:
  friend struct detail::RecordedOp;

  OpBackward(const Backward& backward, const detail::RecordedOp& op)
      : backward_(backward), op_(op) {}

  const Backward& backward_;
  const detail::RecordedOp& op_;
};

/// The operands and results that the gradient of one operand reads, and that are saved for it.
struct GradientUses {
  Dims operands = {};
  Dims results = {};
};

namespace detail {

struct Candidate;

/// What only the library's own ops declare.
struct OpTraits {
  enum class Role : uint8_t {
    computes,
    /// It rearranges its first operand, or converts it. A parameter's gradient passes through such
    /// an op unreduced, and the result is made again where the operand is.
    view,
    cast,
    redistribution,
  };
  /// Chooses the layouts in place of the engine, for an op whose ranks work together.
  using Planner = Candidate (*)(const Signature& call, const std::vector<Layout>& sources,
                                const DeviceMesh& mesh, std::string* explanation);

  Role role = Role::computes;
  /// The operand, if any, of which only the layout counts.
  int layout_operand = -1;
  Planner planner = nullptr;
  /// Operands are saved as the kernel got them, so that backward need not move them again.
  bool saves_moved_operands = false;
  /// Its gradient runs even if none arrives, since other ranks may have one.
  bool always_runs = false;
  /// A matrix product: the gradients of its two operands cost as much apart as together.
  bool is_product = false;
  /// Its kernel is called on `meta` too, where a dry run counts its work, and is trusted.
  bool is_built_in = false;

  /// Whether a recomputation of the cheap ops alone keeps its results.
  bool is_costly() const { return is_product || planner != nullptr; }
};

/// An op, whatever the type of its attributes.
class AnyOp : public std::enable_shared_from_this<AnyOp> {
 public:
  struct Parts {
    std::string_view name;
    Op::RuleFunction rule;
    bool has_kernel;
    bool has_gradient;
    bool has_composition;
    std::vector<GradientUses> uses;
    bool once_differentiable;
    OpTraits traits;
  };

  explicit AnyOp(Parts parts);
  AnyOp(const AnyOp&) = delete;
  AnyOp& operator=(const AnyOp&) = delete;
  virtual ~AnyOp();

  /// The one function that plans, runs, traces, captures and records an op. It returns the first
  /// result, and gives `all` of them if that is not null. With `in_place`, the kernel may write to
  /// the first operand's shard.
  DTensor apply(const Operands& operands, const void* attributes, std::vector<DTensor>* all,
                bool in_place = false) const;
  /// The last steps of `apply`, for results that were made in another way, such as by a collective
  /// that is still under way. The op's composition gives the same values.
  void adopt(const Operands& operands, const void* attributes,
             std::span<const DTensor> results) const;

  const Parts& parts() const { return parts_; }
  virtual void describe(const void* attributes, AttributeWriter& writer) const = 0;
  virtual std::shared_ptr<const void> copy(const void* attributes) const = 0;
  virtual OpShards kernel(const Call& call, const void* attributes) const = 0;
  virtual Gradients gradient(const OpBackward& backward, const void* attributes) const = 0;
  virtual std::vector<DTensor> composition(const std::vector<DTensor>& operands,
                                           const void* attributes) const = 0;

 private:
  class Application;

  Parts parts_;
  /// Of an op that has a kernel.
  std::optional<Op> op_;
};

}  // namespace detail

/// An op: its rule, its kernel, its gradient, and perhaps a composition of other ops that means the
/// same. `A` is the type of its attributes; see `AttributeWriter`. Define each once, with static
/// lifetime. None of the parts mentions a mesh, and all must depend on their arguments alone.
template <class A = NoAttributes>
class OpDefinition {
 public:
  struct Parts {
    std::string_view name;
    /// Checks the call and describes it.
    Op::RuleFunction rule = nullptr;
    /// Makes this rank's shard of each result from `call[i]`. Those may be strided or empty, but
    /// always have data.
    std::function<OpShards(const Call& call, const A& attributes)> kernel = {};
    /// Written in DTensor ops. Without one, the composition is differentiated.
    std::function<Gradients(const OpBackward& backward, const A& attributes)> gradient = {};
    /// For each operand's gradient; the last entry serves for the rest. By default all is saved.
    std::vector<GradientUses> uses = {};
    /// Runs in place of the kernel if there is none, if a dim is cut that the rule needs whole, or
    /// to be differentiated.
    std::function<std::vector<DTensor>(const std::vector<DTensor>& operands, const A& attributes)>
        composition = {};
    /// The gradient is right, but cannot be differentiated in turn. Trying to is an error.
    bool once_differentiable = false;
  };

  explicit OpDefinition(Parts parts) : OpDefinition(std::move(parts), {}) {}
  OpDefinition(const OpDefinition&) = delete;
  OpDefinition& operator=(const OpDefinition&) = delete;
  ~OpDefinition() = default;

  std::string_view name() const { return op_->parts().name; }

  /// The first result, or all.
  DTensor operator()(const OpOperands& operands, const A& attributes = {}) const {
    return op_->apply(operands, &attributes, nullptr);
  }
  std::vector<DTensor> apply(const OpOperands& operands, const A& attributes = {}) const {
    std::vector<DTensor> results;
    op_->apply(operands, &attributes, &results);
    return results;
  }

 protected:
  OpDefinition(Parts parts, const detail::OpTraits& traits)
      : op_(std::make_shared<const Typed>(std::move(parts), traits)) {}

  const detail::AnyOp& erased() const { return *op_; }

 private:
  class Typed final : public detail::AnyOp {
   public:
    Typed(OpDefinition::Parts own, const detail::OpTraits& traits)
        : AnyOp({own.name, own.rule, own.kernel != nullptr, own.gradient != nullptr,
                 own.composition != nullptr, own.uses, own.once_differentiable, traits}),
          own_(std::move(own)) {}

    void describe(const void* attributes, AttributeWriter& writer) const override {
      typed(attributes).describe(writer);
    }
    std::shared_ptr<const void> copy(const void* attributes) const override {
      return std::make_shared<const A>(typed(attributes));
    }
    OpShards kernel(const Call& call, const void* attributes) const override {
      return own_.kernel(call, typed(attributes));
    }
    Gradients gradient(const OpBackward& backward, const void* attributes) const override {
      return own_.gradient(backward, typed(attributes));
    }
    std::vector<DTensor> composition(const std::vector<DTensor>& operands,
                                     const void* attributes) const override {
      return own_.composition(operands, typed(attributes));
    }

   private:
    static const A& typed(const void* attributes) { return *static_cast<const A*>(attributes); }

    OpDefinition::Parts own_;
  };

  /// Recorded and captured graphs share it.
  std::shared_ptr<const detail::AnyOp> op_;
};

}  // namespace tessera
