#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "tessera/dtensor/recording.h"
#include "tessera/dtensor/rule.h"

namespace tessera {
namespace detail {
class AnyOp;
struct OpPlan;

/// What a tensor inherits from the operands that it was computed from.
struct Provenance {
  /// A digest of the layouts that reductions have since removed from sight. It travels with the
  /// tensor's collectives, so ranks that disagree about a shape that they only sum are found out.
  uint64_t reduced_layouts = 0;
  /// Of a local value that stands for a part of a larger tensor: how often the generator had been
  /// set when the part was taken. Else -1.
  int64_t part_since_seeding = -1;
};
}  // namespace detail

/// The rule of an op, under its name. Define each once, with static lifetime. With `Call` and
/// `record` it is the level below `OpDefinition`, whose ops cannot be captured or differentiated
/// twice.
class Op {
 public:
  /// Checks the call and describes it. It is a plain function so that it can see nothing else.
  using RuleFunction = Rule (*)(const Signature&);

  Op(std::string_view name, RuleFunction rule) noexcept;
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  ~Op();

  std::string_view name() const { return name_; }
  RuleFunction rule() const { return rule_; }

  /// Every op that exists, by name.
  static std::vector<const Op*> all();

 private:
  std::string_view name_;
  RuleFunction rule_;
  Op* next_;
};

/// One call of an op. Making it looks up the plan and redistributes the operands; the op then runs
/// its kernel on the shards and wraps what it gets.
class Call {
 public:
  Call(const Op& op, const Operands& operands, const Attributes& attributes = {});
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  /// This rank's shard of an operand in the chosen layout. It may be strided, empty or on `meta`.
  /// Along a sliding dim it is the rank's window.
  const Tensor& operator[](int operand) const { return *shards_[operand]; }
  /// The global indices that this rank has of a factor of the rule, ascending.
  Runs indices(Rule::Factor factor) const;

  /// How many results the rule has.
  int results() const;
  /// The shape and dtype that this rank's shard of a result must have, and its device.
  const Shape& shape(int result = 0) const;
  DType dtype(int result = 0) const;
  Device device() const;
  /// Such a shard, not yet filled.
  Tensor empty(int result = 0) const;

  /// The result with this shard, without a history.
  DTensor wrap(Tensor shard, int result = 0) const;
  const Layout& layout(int result = 0) const;
  /// What the rule saw: the operands' global shapes and dtypes, and the attributes.
  const Signature& signature() const;

  // The rest is the library's own, and no promise is made of it.

  const detail::OpPlan& plan() const { return *plan_; }
  /// The first operand's shard, for the kernel to write to and return. It is a copy unless the op
  /// was applied in place.
  Tensor& target() const;

 private:
  friend class detail::AnyOp;

  Call(std::shared_ptr<const detail::OpPlan> plan, const Operands& operands);
  void use_remembered_totals(Operands& operands);
  void assemble_windows();
  DTensor wrap_checked(Tensor&& shard, int result) const;

  std::shared_ptr<const detail::OpPlan> plan_;
  /// If set, `plan_` runs on remembered totals, and the results are made pending as in this plan.
  std::shared_ptr<const detail::OpPlan> plan_of_terms_;
  detail::Provenance provenance_;
  SmallVector<const Tensor*> shards_;
  /// Shards that had to move.
  mutable std::vector<Tensor> moved_;
  Tensor* target_ = nullptr;
};

}  // namespace tessera
