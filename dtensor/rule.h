#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/base/dtype.h"
#include "tessera/base/reduce_op.h"
#include "tessera/placements/dim_layout.h"

namespace tessera {

/// An op's arguments other than tensors, as far as its rule depends on them.
using Attributes = SmallVector<int64_t, 8>;

/// All that a rule can see of a call. It is also the key of the plan cache, so nothing that
/// matters can be left out of that.
struct Signature {
  std::string_view op;
  std::vector<Shape> shapes;
  std::vector<DType> dtypes;
  Attributes attributes;
};

/// What a dim has beyond its ends, shown for a b c d.
enum class PadMode : uint8_t {
  /// 0 0 | a b c d | 0 0
  zeros,
  /// c d | a b c d | a b
  circular,
  /// c b | a b c d | c b
  reflect,
  /// a a | a b c d | d d
  replicate,
};

namespace detail {

/// Which indices of a dim go with each index of a factor. Index i reaches from (i * step + first) /
/// divisor to (i * step + last) / divisor, both rounded down, and perhaps beyond the dim's ends.
struct Reach {
  int64_t extent;
  int64_t step = 1;
  int64_t first = 0;
  int64_t last = 0;
  int64_t divisor = 1;
  PadMode edge = PadMode::zeros;
};

}  // namespace detail

/// An op's index structure, as in einsum. It never mentions a mesh: the engine derives the valid
/// layouts from it. Each dim of an operand or result is a factor, a product of factors, a window
/// of one, or a dim that one slides over; dims that share a factor are cut alike.
class Rule {
 public:
  /// Factors are numbered from 0 in the order in which they are made.
  using Factor = int;
  using Window = detail::Window;

  enum class Role : uint8_t { free, reduced, whole };

  struct FactorInfo {
    int64_t extent;
    Role role;
    ReduceOp op;
  };

  /// Index i of a factor reads the `size` indices i * stride - padding + k * dilation of a dim.
  struct Sliding {
    /// Of the dim.
    int64_t extent;
    int64_t size = 1;
    int64_t stride = 1;
    int64_t dilation = 1;
    int64_t padding = 0;
    PadMode edge = PadMode::zeros;
  };

  struct Dim {
    Dim(Factor factor) : factors{factor} {}
    /// The row-major product of `factors`.
    static Dim product(const Dims& factors);
    /// The indices start, start + step, ... of `factor`.
    static Dim window(Factor factor, Window window);

    /// A dim that `factor` slides over. A kernel has one run of that factor. Of an operand it gets
    /// all from the run's first read to its last, padding and other ranks' indices included. Of a
    /// result it makes the same stretch, and overlaps are added up on the ranks that own them.
    static Dim sliding(Factor factor, const Sliding& window);

    Dims factors;
    std::optional<Window> part;
    /// The library's own.
    std::optional<detail::Reach> reach = {};
  };
  using Term = std::vector<Dim>;

  struct Result {
    Term term;
    DType dtype;
  };

  /// What else floating terms need to pass, outside strict mode. The library's own.
  enum class Guard : uint8_t {
    none,
    /// No operand is a replica that would be added to one term.
    all_pending,
    /// The same for the first operand.
    first_pending,
    /// They never pass.
    strict_only,
  };

  struct Permission {
    ReduceOp op;
    Dims operands;
    Guard guard = Guard::none;
  };

  /// The whole rule of an op that works element by element. The operands broadcast, and the result
  /// has their promoted dtype.
  static Rule pointwise(const Signature& call);

  /// A factor that may be cut, and that every result has.
  Factor free(int64_t extent) { return add({extent, Role::free, ReduceOp::sum}); }
  /// A factor that may be cut; a result that lacks it is then Partial(op).
  Factor reduced(int64_t extent, ReduceOp op = ReduceOp::sum) {
    return add({extent, Role::reduced, op});
  }
  /// A factor that must be on one rank.
  Factor whole(int64_t extent) { return add({extent, Role::whole, ReduceOp::sum}); }
  /// A free factor for each dim.
  Term free(const Shape& shape);
  /// The term of an operand of `shape` that broadcasts to `term`.
  Term broadcast(const Term& term, const Shape& shape);

  /// Describes the next operand, or the next result.
  Rule& operand(Term term);
  Rule& result(Term term, DType dtype);

  /// Permits a pending `op` to pass through to the results: where these operands are all
  /// Partial(op) and the others are replicas, the results are Partial(op). Any other Partial is
  /// reduced first, as is one whose dtype is not the first result's.
  Rule& commutes_with(ReduceOp op, const Dims& operands);
  /// The op is linear in these operands together, so it commutes with sum and avg.
  Rule& linear_in(const Dims& operands);
  /// The op only moves the elements of these operands, so it commutes with every reduction.
  Rule& rearranges(const Dims& operands);
  /// Lets a Partial of a floating dtype pass into a wider one too.
  Rule& may_widen();

  /// This operand keeps its cuts, as the target of an in-place op must.
  Rule& pin(int operand);
  /// The arithmetic for each combination of all factors' indices; by default that of a plain pass
  /// over memory.
  Rule& work(double operations);

  const std::vector<FactorInfo>& factors() const { return factors_; }
  const std::vector<Term>& operands() const { return operands_; }
  const std::vector<Result>& results() const { return results_; }
  const std::vector<Permission>& permissions() const { return permissions_; }
  bool widens() const { return widens_; }
  std::optional<int> pinned() const { return pinned_; }
  double work() const { return work_; }

  int64_t extent(const Dim& dim) const;
  /// Refuses a rule that does not describe the call.
  void check(const Signature& call) const;

  // The rest is the library's own, and no promise is made of it.

  /// Describes all operands as broadcasting to one shape, and gives its term.
  Term broadcast_operands(const Signature& call);
  /// Restricts the permissions so far.
  Rule& guarded(Guard guard);
  /// Pins the target of an in-place op. Outside strict mode, the result has nothing pending that
  /// the target has not.
  Rule& updates(int operand);
  bool is_in_place() const { return in_place_; }
  /// The library's ops refuse complex tensors, unless they say this or `rearranges`.
  Rule& allow_complex();
  bool allows_complex() const { return allows_complex_; }

  /// Factors that the op's own planner lets one mesh dim cut at once, whatever their roles. With
  /// `zigzag`, later indices have more work. Only the search for a plan reads this.
  struct JointCut {
    Dims factors;
    bool zigzag = false;
  };
  Rule& cuts_together(JointCut cut);
  const std::vector<JointCut>& joint_cuts() const { return joint_cuts_; }

 private:
  Factor add(FactorInfo factor);

  std::vector<FactorInfo> factors_;
  std::vector<Term> operands_;
  std::vector<Result> results_;
  std::vector<Permission> permissions_;
  std::vector<JointCut> joint_cuts_;
  bool widens_ = false;
  bool in_place_ = false;
  bool allows_complex_ = false;
  std::optional<int> pinned_;
  double work_ = 16;
};

/// "[a, b], [b, c] -> [a, c]; b: sum"
std::string to_string(const Rule& rule);

}  // namespace tessera
