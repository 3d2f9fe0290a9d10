#include "tessera/dtensor/detail/propagation.h"

#include <cmath>
#include <map>
#include <optional>

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/offers.h"
#include "tessera/dtensor/detail/reach.h"
#include "tessera/placements/detail/overlaps.h"
#include "tessera/placements/planner.h"

// Each mesh dim is put to one use: it cuts a factor, it carries a pending reduction through under
// one of the rule's permissions, or its ranks all do the same. A candidate is a use for each mesh
// dim and a layout for each factor.
//
// For example, take the rule [a, b], [b, c] -> [a, c]; b: sum, with x as (Shard(0), Shard(1)) and w
// as (Replicate, Replicate). The operands offer a cut of a along mesh dim 0 and of b along mesh dim
// 1. Each mesh dim can take its cut or repeat the work, which makes four candidates:
//
//   mesh dim 0  mesh dim 1  x         w        result        needs
//   cut a       cut b       (S0, S1)  (R, S0)  (S0, P(sum))  a slice of w
//   cut a       repeat      (S0, R)   (R, R)   (S0, R)       an all-gather of x
//   repeat      cut b       (R, S1)   (R, S0)  (R, P(sum))   an all-gather of x
//   repeat      repeat      (R, R)    (R, R)   (R, R)        an all-gather of x
//
// Only the first needs no communication now, so it wins without a look at the prices.

namespace tessera::detail {
namespace {

/// For each local step, so that an operand is left as it is where prices are otherwise equal.
constexpr double kLocalStepSeconds = 1e-12;

/// Cuts along the same mesh dims whose prices are within this ratio are told apart by balance.
constexpr double kNearTie = 1.25;

using Guard = Rule::Guard;

struct Use {
  enum class Kind : uint8_t { cut, carry, repeat };

  Kind kind;
  /// The factor or the permission.
  int index;
};

bool has_factor(const Rule::Term& term, Rule::Factor factor) {
  return std::ranges::any_of(term,
                             [&](const Rule::Dim& dim) { return dim.factors.contains(factor); });
}

/// Adds mesh dims to a pending reduction, unless it is of another kind.
bool extend(Pending& pending, MeshDimSet dims, ReduceOp op) {
  if (dims.empty()) return true;
  if (!pending.empty() && pending.op != op) return false;
  pending = {pending.dims | dims, op};
  return true;
}

class Search {
 public:
  Search(const Rule& rule, const Signature& call, const std::vector<Layout>& operands,
         const Links& links, Device device, bool strict, std::vector<Candidate>* all)
      : rule_(rule),
        call_(call),
        sources_(operands),
        mesh_(operands[0].mesh_shape()),
        links_(links),
        work_rate_(work_rate(cost_model(device), rule.work(), call.dtypes)),
        strict_(strict),
        all_(all),
        offers_(collect_offers(rule, operands)),
        cutting_(offers_.size()),
        operand_pending_(operands.size()),
        prices_(operands.size()) {
    for (const Rule::FactorInfo& factor : rule.factors()) factors_.emplace_back(factor.extent);
  }

  Candidate run() {
    std::vector<std::vector<Use>> uses;
    Shape counts;
    for (int mesh_dim = 0; mesh_dim < mesh_.size(); ++mesh_dim) {
      uses.push_back(uses_of(mesh_dim));
      counts.push_back(std::ssize(uses.back()));
    }
    Coordinate choice = origin(counts);
    do {
      if (assign(uses, choice) && (!best_ || best_->communicates || all_ || !drops_a_cut())) {
        lay_out_from(0);
      }
    } while (advance(choice, counts));
    if (!best_) {
      fail("{}: no layout fits its rule, {}, with the pinned operand as it lies", call_.op, rule_);
    }
    return std::move(*best_);
  }

 private:
  struct Price {
    Layout target;
    bool communicates;
    double seconds;
  };

  std::vector<Use> uses_of(int mesh_dim) const {
    std::vector<Use> uses;
    const std::optional<int> pinned = rule_.pinned();
    for (int factor = 0; factor < std::ssize(offers_); ++factor) {
      const auto cuts = [&](const DimLayout& offer) {
        return offer.mesh_dims().contains(mesh_dim);
      };
      if (std::ranges::none_of(offers_[factor], cuts)) continue;
      if (pinned && has_factor(rule_.operands()[*pinned], factor)) {
        return {{Use::Kind::cut, factor}};
      }
      uses.push_back({Use::Kind::cut, factor});
    }
    for (int i = 0; i < std::ssize(rule_.permissions()); ++i) {
      if (can_carry(rule_.permissions()[i], mesh_dim)) uses.push_back({Use::Kind::carry, i});
    }
    uses.push_back({Use::Kind::repeat, 0});
    return uses;
  }

  /// Integers add up and multiply exactly, and in strict mode the user has ruled reductions out.
  Guard guard_of(const Rule::Permission& permission) const {
    return strict_ || !is_inexact(rule_.results()[0].dtype) ? Guard::none : permission.guard;
  }

  bool can_carry(const Rule::Permission& permission, int mesh_dim) const {
    if (guard_of(permission) == Guard::strict_only) return false;
    if (rule_.is_in_place() && !strict_) {
      const Pending& target = sources_[rule_.pinned().value_or(0)].pending();
      if (!target.dims.contains(mesh_dim) || target.op != permission.op) return false;
    }
    const DType result = rule_.results()[0].dtype;
    bool wanted = false;
    for (const int operand : permission.operands) {
      const Pending& pending = sources_[operand].pending();
      if (!pending.dims.contains(mesh_dim)) continue;
      // Terms that are converted no longer reduce to the converted total: they round, or wrap.
      const DType own = call_.dtypes[operand];
      if (own != result &&
          (!rule_.widens() || !is_floating(own) || promote_types(own, result) != result)) {
        return false;
      }
      // A mean becomes a sum for free, and can then stand beside one that a cut gives.
      wanted = wanted || pending.op == permission.op ||
               (pending.op == ReduceOp::avg && permission.op == ReduceOp::sum);
    }
    return wanted;
  }

  /// Whether the operands that its guard names still consist of terms of their own.
  bool passes_guard(const Rule::Permission& permission) const {
    const auto has_terms = [&](int operand) {
      return !(sources_[operand].pending().dims & operand_pending_[operand].dims).empty();
    };
    const Guard guard = guard_of(permission);
    if (guard == Guard::all_pending) return std::ranges::all_of(permission.operands, has_terms);
    return guard != Guard::first_pending || has_terms(permission.operands[0]);
  }

  /// Takes on a use for each mesh dim. False if they would leave two kinds of reduction pending, or
  /// fail a guard.
  bool assign(const std::vector<std::vector<Use>>& uses, const Coordinate& choice) {
    std::ranges::fill(cutting_, MeshDimSet());
    std::ranges::fill(operand_pending_, Pending());
    Pending carried;
    for (int mesh_dim = 0; mesh_dim < mesh_.size(); ++mesh_dim) {
      const Use use = uses[mesh_dim][choice[mesh_dim]];
      if (use.kind == Use::Kind::cut) cutting_[use.index] |= MeshDimSet::of(mesh_dim);
      if (use.kind != Use::Kind::carry) continue;
      const Rule::Permission& permission = rule_.permissions()[use.index];
      if (!extend(carried, MeshDimSet::of(mesh_dim), permission.op)) return false;
      for (const int operand : permission.operands) {
        extend(operand_pending_[operand], MeshDimSet::of(mesh_dim), permission.op);
      }
    }
    for (int mesh_dim = 0; mesh_dim < mesh_.size(); ++mesh_dim) {
      const Use use = uses[mesh_dim][choice[mesh_dim]];
      if (use.kind == Use::Kind::carry && !passes_guard(rule_.permissions()[use.index])) {
        return false;
      }
    }
    result_pending_.assign(rule_.results().size(), carried);
    for (size_t i = 0; i < result_pending_.size(); ++i) {
      for (int factor = 0; factor < std::ssize(cutting_); ++factor) {
        if (has_factor(rule_.results()[i].term, factor)) continue;
        if (!extend(result_pending_[i], cutting_[factor], rule_.factors()[factor].op)) return false;
      }
    }
    return true;
  }

  /// A quick test for candidates that must communicate.
  bool drops_a_cut() const {
    for (size_t i = 0; i < sources_.size(); ++i) {
      for (int d = 0; numel(sources_[i].shape()) > 0 && d < sources_[i].ndim(); ++d) {
        MeshDimSet kept;
        for (const Rule::Factor factor : rule_.operands()[i][d].factors) kept |= cutting_[factor];
        if (!kept.contains(sources_[i].cut_dims(d))) return true;
      }
    }
    return false;
  }

  bool slides(int factor) const {
    const auto has_it = [factor](const Rule::Term& term) {
      return std::ranges::any_of(
          term, [&](const Rule::Dim& dim) { return dim.reach && dim.factors[0] == factor; });
    };
    return std::ranges::any_of(rule_.operands(), has_it) ||
           std::ranges::any_of(rule_.results(), has_it, &Rule::Result::term);
  }

  void lay_out_from(int factor) {
    if (factor == std::ssize(factors_)) return consider();
    if (cutting_[factor].empty()) {
      factors_[factor] = DimLayout(factors_[factor].extent());
      return lay_out_from(factor + 1);
    }
    const auto [known, is_new] = layouts_.try_emplace({factor, cutting_[factor].bits()});
    if (is_new) known->second = layouts_along(offers_[factor], cutting_[factor], mesh_);
    for (const DimLayout& layout : known->second) {
      factors_[factor] = slides(factor) ? in_single_runs(layout, mesh_) : layout;
      lay_out_from(factor + 1);
    }
  }

  const Price& price(size_t operand) {
    Layout target(mesh_,
                  lay_out_term(rule_.operands()[operand], factors_, mesh_, &sources_[operand]),
                  operand_pending_[operand]);
    const auto known = prices_[operand].find(target.identity());
    if (known != prices_[operand].end()) return known->second;
    // Padding a shard into a term moves nothing, but makes it as large as gathering would. Priced
    // as free, it would turn every shard that meets a pending sum into a whole tensor.
    const Layout& source = sources_[operand];
    const Pending unpadded{target.pending().dims - source.cut_dims(), target.pending().op};
    const Layout priced = unpadded == target.pending() ? target : target.with_pending(unpadded);
    const RedistributionPlan plan = direct_plan(source, priced, call_.dtypes[operand], links_);
    const size_t steps = plan.steps.size() + (priced == target ? 0 : 1);
    const double seconds = plan.seconds() + kLocalStepSeconds * static_cast<double>(steps);
    const void* key = target.identity();
    return prices_[operand]
        .emplace(key, Price{std::move(target), plan.communicates(), seconds})
        .first->second;
  }

  bool loses(const Candidate& candidate, double allowance = 1) const {
    return best_ && std::pair(candidate.communicates, candidate.seconds) >=
                        std::pair(best_->communicates, best_->seconds * allowance);
  }

  /// Above 1 if the pieces of `factors_` are less even than those of the best candidate so far, and
  /// 1 if the two do not compare. Two shifted slices of a tensor cost the same to bring together at
  /// either's cut. Always taking the first would move the cut one way, sweep after sweep.
  double relative_imbalance() const {
    const auto squares = [&](const DimLayout& layout) {
      double total = 0;
      for_each_along(mesh_, layout.mesh_dims(), origin(mesh_),
                     [&](const Coordinate& at) { total += std::pow(layout.size(at), 2); });
      return total;
    };
    if (!best_ || !best_->communicates ||
        !std::ranges::equal(factors_, best_->factors, {}, &DimLayout::mesh_dims,
                            &DimLayout::mesh_dims) ||
        !std::ranges::equal(operand_pending_, best_->operands, {}, &Pending::dims,
                            [](const Layout& x) { return x.pending().dims; })) {
      return 1;
    }
    double ratio = 1;
    for (size_t i = 0; i < factors_.size(); ++i) {
      if (factors_[i] != best_->factors[i])
        ratio *= squares(factors_[i]) / squares(best_->factors[i]);
    }
    return ratio;
  }

  void consider() {
    const double imbalance = relative_imbalance();
    const double allowance = imbalance < 1 ? kNearTie : imbalance > 1 ? 1 / kNearTie : 1;
    Candidate candidate;
    double work = rule_.work();
    for (const DimLayout& factor : factors_) {
      work *= static_cast<double>(factor.extent()) /
              static_cast<double>(group_size(mesh_, factor.mesh_dims()));
    }
    candidate.seconds = work / work_rate_;
    for (size_t i = 0; i < sources_.size(); ++i) {
      const Price& moving = price(i);
      candidate.operands.push_back(moving.target);
      candidate.communicates = candidate.communicates || moving.communicates;
      candidate.seconds += moving.seconds;
      if (!all_ && loses(candidate, allowance)) return;
    }
    for (size_t i = 0; i < result_pending_.size(); ++i) {
      const Rule::Result& result = rule_.results()[i];
      const Layout& layout = candidate.results.emplace_back(
          mesh_, lay_out_term(result.term, factors_, mesh_), result_pending_[i]);
      candidate.seconds += direct_plan(layout, layout.reduced(), result.dtype, links_).seconds();
    }
    candidate.factors = factors_;
    if (all_) all_->push_back(candidate);
    if (!loses(candidate, allowance)) best_ = std::move(candidate);
  }

  const Rule& rule_;
  const Signature& call_;
  const std::vector<Layout>& sources_;
  const Shape& mesh_;
  const Links& links_;
  double work_rate_;
  bool strict_;
  std::vector<Candidate>* all_;
  std::vector<std::vector<DimLayout>> offers_;

  // The candidate that is being built.
  std::vector<MeshDimSet> cutting_;
  std::vector<Pending> operand_pending_;
  std::vector<Pending> result_pending_;
  std::vector<DimLayout> factors_;

  std::map<std::pair<int, uint32_t>, std::vector<DimLayout>> layouts_;
  std::vector<std::map<const void*, Price>> prices_;
  std::optional<Candidate> best_;
};

}  // namespace

bool cuts_a_whole_factor(const Rule& rule, const std::vector<Layout>& operands) {
  const auto is_whole = [&](Rule::Factor factor) {
    return rule.factors()[factor].role == Rule::Role::whole;
  };
  for (size_t i = 0; i < operands.size(); ++i) {
    for (int dim = 0; dim < operands[i].ndim(); ++dim) {
      const MeshDimSet cuts = operands[i].cut_dims(dim);
      if (cuts.empty() || std::ranges::none_of(rule.operands()[i][dim].factors, is_whole)) continue;
      if (i == 0 || (cuts & operands[0].cut_dims()).empty()) return true;
    }
  }
  return false;
}

Candidate propagate(const Rule& rule, const Signature& call, const std::vector<Layout>& operands,
                    const Links& links, Device device, bool strict, std::vector<Candidate>* all) {
  return Search(rule, call, operands, links, device, strict, all).run();
}

}  // namespace tessera::detail
