#include "tessera/autograd/recompute.h"

#include "tessera/autograd/detail/costly_results.h"
#include "tessera/autograd/detail/recomputed_op.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/engine_mode.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;
using Saver = decltype(Recording::saver);
using KernelRunner = decltype(Recording::kernel_runner);

struct RecomputedOp {
  bool is_running = false;
};

/// One call. The graph is that of the first run; the second only supplies the saved tensors, which
/// are told apart by the order in which they were saved.
class Frame : public std::enable_shared_from_this<Frame> {
 public:
  Frame(OpFunction function, const std::vector<DTensor>& inputs, const RecomputeOptions& options,
        bool remakes_results)
      : function_(std::move(function)),
        remakes_results_(remakes_results),
        is_in_steered_op_(RankContext::current().state<Recording>().is_in_steered_op),
        generator_(RankContext::current().generator),
        rows_(RankContext::current().state<Recording>().rows),
        strict_(is_strict()),
        captured_(current_capture() != nullptr) {
    for (const DTensor& x : inputs) inputs_.emplace_back(x);
    if (options.cheap_ops_only) costly_.emplace();
  }

  std::vector<DTensor> run_first(const std::vector<DTensor>& inputs) {
    Recording& state = RankContext::current().state<Recording>();
    const Scoped<KernelRunner> keeping(state.kernel_runner, first_runner());
    Staging::Mover& mover = Staging::current().mover;
    const Scoped<Staging::Mover> noting(mover, first_mover(mover));
    const Scoped<Saver> saving(state.saver, [&](const DTensor& x) {
      if (costly_) costly_->note_saved(x);
      return is_kept(x, inputs) ? nullptr : recipe_for(x, slots_);
    });
    std::vector<DTensor> results = function_(inputs);
    for (size_t i = 0; remakes_results_ && i < results.size(); ++i)
      state_of(results[i]).recipe = recipe_for(results[i], result_slots_);
    if (costly_) costly_->finish_first();
    generator_after_ = RankContext::current().generator;
    writes_ = next_write();
    return results;
  }

 private:
  struct Input {
    explicit Input(const DTensor& x)
        : value(x),
          needs_grad(x.defined() && x.needs_grad()),
          has_recipe(x.defined() && state_of(x).recipe),
          site(x.defined() ? state_of(x).site : nullptr) {}

    SavedTensor value;
    bool needs_grad;
    bool has_recipe;
    std::shared_ptr<const Site> site;
  };
  struct Slot {
    std::weak_ptr<DTensor> value;
    Shape shape;
    DType dtype;
  };

  /// The value lives as long as its recipe, so backward frees it as it would a saved tensor.
  std::shared_ptr<const Recipe> recipe_for(const DTensor& x, std::vector<Slot>& slots) {
    const auto value = std::make_shared<DTensor>();
    slots.push_back({value, x.shape(), x.dtype()});
    const auto make = [frame = shared_from_this(), value] {
      if (!value->defined()) frame->run_again();
      return *value;
    };
    return std::make_shared<const Recipe>(Recipe{.make = make, .made = value});
  }

  /// An op need not run again to give back its own operand.
  bool is_kept(const DTensor& x, const std::vector<DTensor>& inputs) const {
    return remakes_results_ && std::ranges::any_of(inputs, [&](const DTensor& input) {
             return &state_of(input) == &state_of(x);
           });
  }

  /// An input as the first run had it, so that the ops save the same things.
  static DTensor restore(const Input& input) {
    DTensor value = input.value.get();
    if (!value.defined()) return value;
    const GradMode recording(true);
    DTensor leaf = value.detach();
    state_of(leaf).site = nullptr;
    const DTensor x = to(leaf.requires_grad(input.needs_grad), value.dtype());
    state_of(x).site = input.site;
    if (input.has_recipe) {
      state_of(x).recipe = std::make_shared<const Recipe>(Recipe{[value] { return value; }});
    }
    return x;
  }

  /// An outer call's runner never sees these ops: it cannot tell which of their results are needed.
  KernelRunner first_runner() {
    if (!costly_) return nullptr;
    return [this](const Call& /*call*/, bool is_costly, const CostlyResults::Kernel& kernel) {
      return costly_->run_first(is_costly, kernel);
    };
  }

  KernelRunner second_runner() {
    if (!costly_) return nullptr;
    return [this](const Call& call, bool is_costly, const CostlyResults::Kernel& kernel) {
      std::optional<OpShards> shards = costly_->run_again(call, is_costly, kernel);
      if (!shards) refuse(0);
      return *std::move(shards);
    };
  }

  /// Under a pipeline's schedule, no other stage sends anything again, so what came is kept.
  Staging::Mover first_mover(const Staging::Mover& outer) {
    if (!outer) return nullptr;
    return [this, outer](const DTensor& x, const DeviceMesh& stage) {
      DTensor y = outer(x, stage);
      const Scoped<Saver> kept(RankContext::current().state<Recording>().saver, nullptr);
      moved_.emplace_back(y);
      return y;
    };
  }

  Staging::Mover second_mover() {
    if (moved_.empty()) return nullptr;
    return [this](const DTensor& /*x*/, const DeviceMesh& /*stage*/) {
      if (next_moved_ == moved_.size()) refuse(0);
      return restore(moved_[next_moved_++]);
    };
  }

  void run_again() {
    std::vector<DTensor> inputs;
    inputs.reserve(inputs_.size());
    for (const Input& input : inputs_) inputs.push_back(restore(input));
    RankContext& context = RankContext::current();
    Recording& state = context.state<Recording>();
    const GradMode recording(true);
    const Scoped<Run> unchanged(state.forbidden_writes, {writes_, next_write()});
    const Scoped<bool> again(state.recomputes, true);
    const Scoped<bool> as_steered(state.is_in_steered_op, is_in_steered_op_);
    const Scoped<bool> as_captured(state.recomputes_captured, captured_);
    const Scoped<GeneratorState> same_draws(context.generator, generator_);
    const Scoped<BatchRows> same_rows(state.rows, rows_);
    const Scoped<KernelRunner> sparing(state.kernel_runner, second_runner());
    const Scoped<Staging::Mover> same_moves(Staging::current().mover, second_mover());
    EngineMode& mode = context.state<EngineMode>();
    const Scoped<bool> same_mode(mode.strict, strict_);
    const Scoped<bool> careful(mode.passes_all_sums, false);
    size_t next = 0;
    const Scoped<Saver> saving(state.saver, [&](const DTensor& x) {
      if (is_kept(x, inputs)) return nullptr;
      if (next == slots_.size() || slots_[next].shape != x.shape() ||
          slots_[next].dtype != x.dtype()) {
        refuse(next);
      }
      if (const auto value = slots_[next++].value.lock()) *value = kept_for_backward(x);
      // Nobody uses what follows, so it need not reduce the sum at the end of a block.
      mode.passes_all_sums = next == slots_.size() && !remakes_results_;
      return nullptr;
    });
    const std::vector<DTensor> results = function_(inputs);
    if (next != slots_.size() || context.generator != generator_after_) refuse(next);
    for (size_t i = 0; i < result_slots_.size(); ++i) {
      const auto value = result_slots_[i].value.lock();
      if (value && !value->defined()) *value = kept_for_backward(results[i]);
    }
    // All that can still be asked for is there now, and the operands may go.
    if (remakes_results_) inputs_.clear();
  }

  [[noreturn]] void refuse(size_t at) const {
    fail(
        "recompute: the second run differs from the first at saved tensor {} of {}; the function "
        "must do the same both times",
        at, slots_.size());
  }

  OpFunction function_;
  bool remakes_results_;
  bool is_in_steered_op_;
  GeneratorState generator_;
  GeneratorState generator_after_;
  BatchRows rows_;
  /// It decides layouts and steps, so the second run must have that of the first.
  bool strict_;
  bool captured_;
  int64_t writes_ = 0;
  std::vector<Input> inputs_;
  std::vector<Slot> slots_;
  std::vector<Slot> result_slots_;
  std::optional<CostlyResults> costly_;
  std::vector<Input> moved_;
  size_t next_moved_ = 0;
};

}  // namespace

DTensor recompute(const std::function<DTensor(const std::vector<DTensor>&)>& function,
                  const std::vector<DTensor>& inputs) {
  return recompute(function, inputs, {});
}

DTensor recompute(const std::function<DTensor(const std::vector<DTensor>&)>& function,
                  const std::vector<DTensor>& inputs, const RecomputeOptions& options) {
  if (!is_grad_enabled()) return function(inputs);
  const auto as_list = [function](const std::vector<DTensor>& given) {
    return std::vector<DTensor>{function(given)};
  };
  return std::make_shared<Frame>(as_list, inputs, options, false)->run_first(inputs)[0];
}

std::vector<DTensor> detail::recompute_with_results(const OpFunction& op,
                                                    const std::vector<DTensor>& operands) {
  const auto marked = [op](const std::vector<DTensor>& given) {
    const Scoped<bool> inside(RankContext::current().state<RecomputedOp>().is_running, true);
    return op(given);
  };
  return std::make_shared<Frame>(marked, operands, RecomputeOptions(), true)->run_first(operands);
}

bool detail::is_in_recomputed_op() {
  return RankContext::current().state<RecomputedOp>().is_running;
}

void detail::keep_for_backward(const DTensor& x) {
  std::shared_ptr<const Recipe>& recipe = state_of(x).recipe;
  if (!recipe || !recipe->made) return;
  *recipe->made = kept_for_backward(x);
  recipe = nullptr;
}

}  // namespace tessera
