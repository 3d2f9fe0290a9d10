#include "tessera/autograd/recompute.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/dtensor/detail/engine_mode.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;
using Function = std::function<DTensor(const std::vector<DTensor>&)>;
using Saver = decltype(Recording::saver);

/// One call. The graph is that of the first run; the second only supplies the saved tensors, which
/// are told apart by the order in which they were saved.
class Frame : public std::enable_shared_from_this<Frame> {
 public:
  Frame(Function function, const std::vector<DTensor>& inputs)
      : function_(std::move(function)),
        generator_(RankContext::current().generator),
        strict_(is_strict()) {
    for (const DTensor& x : inputs) {
      inputs_.push_back(
          {SavedTensor(x), x.defined() && x.needs_grad(), x.defined() && state_of(x).recipe});
    }
  }

  DTensor run_first(const std::vector<DTensor>& inputs) {
    const Scoped<Saver> saving(
        RankContext::current().state<Recording>().saver, [this](const DTensor& x) {
          // The value lives as long as its recipe, so backward frees it as it would a saved tensor.
          const auto value = std::make_shared<DTensor>();
          slots_.push_back({value, x.shape(), x.dtype()});
          return std::make_shared<const Recipe>(Recipe{[frame = shared_from_this(), value] {
            if (!value->defined()) frame->run_again();
            return *value;
          }});
        });
    DTensor result = function_(inputs);
    generator_after_ = RankContext::current().generator;
    writes_ = next_write();
    return result;
  }

 private:
  struct Input {
    SavedTensor value;
    bool needs_grad;
    bool has_recipe;
  };
  struct Slot {
    std::weak_ptr<DTensor> value;
    Shape shape;
    DType dtype;
  };

  /// An input as the first run had it, so that the ops save the same things.
  static DTensor restore(const Input& input) {
    DTensor value = input.value.get();
    if (!value.defined()) return value;
    const GradMode recording(true);
    const DTensor x = to(value.detach().requires_grad(input.needs_grad), value.dtype());
    if (input.has_recipe) {
      state_of(x).recipe = std::make_shared<const Recipe>(Recipe{[value] { return value; }});
    }
    return x;
  }

  void run_again() {
    std::vector<DTensor> inputs;
    inputs.reserve(inputs_.size());
    for (const Input& input : inputs_) inputs.push_back(restore(input));
    RankContext& context = RankContext::current();
    Recording& state = context.state<Recording>();
    const GradMode recording(true);
    const Scoped<Run> unchanged(state.forbidden_writes, {writes_, next_write()});
    const Scoped<GeneratorState> same_draws(context.generator, generator_);
    EngineMode& mode = context.state<EngineMode>();
    const Scoped<bool> same_mode(mode.strict, strict_);
    const Scoped<bool> careful(mode.passes_all_sums, false);
    size_t next = 0;
    const Scoped<Saver> saving(state.saver, [&](const DTensor& x) {
      if (next == slots_.size() || slots_[next].shape != x.shape() ||
          slots_[next].dtype != x.dtype()) {
        refuse(next);
      }
      if (const auto value = slots_[next++].value.lock()) *value = kept_for_backward(x);
      // Nobody uses what follows, so it need not reduce the sum at the end of a block.
      mode.passes_all_sums = next == slots_.size();
      return nullptr;
    });
    function_(inputs);
    if (next != slots_.size() || context.generator != generator_after_) refuse(next);
  }

  [[noreturn]] void refuse(size_t at) const {
    fail(
        "recompute: the second run differs from the first at saved tensor {} of {}; the function "
        "must do the same both times",
        at, slots_.size());
  }

  Function function_;
  GeneratorState generator_;
  GeneratorState generator_after_;
  /// It decides layouts and steps, so the second run must have that of the first.
  bool strict_;
  int64_t writes_ = 0;
  std::vector<Input> inputs_;
  std::vector<Slot> slots_;
};

}  // namespace

DTensor recompute(const Function& function, const std::vector<DTensor>& inputs) {
  if (!is_grad_enabled()) return function(inputs);
  return std::make_shared<Frame>(function, inputs)->run_first(inputs);
}

}  // namespace tessera
