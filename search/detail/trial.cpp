#include "tessera/search/detail/trial.h"

#include "tessera/autograd/backward.h"
#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/nn/adamw.h"
#include "tessera/nn/detail/parameter_state.h"
#include "tessera/search/detail/steering.h"

namespace tessera::detail {
namespace {

class BorrowedModel {
 public:
  explicit BorrowedModel(const nn::Module& model) : steering_(Steering::of(model), nullptr) {
    for (const nn::NamedParameter& named : model.distinct_parameters()) {
      ParameterState& state = *ParameterState::of(named.parameter);
      const bool is_frozen =
          state.stored.defined() ? !state.stored.needs_grad() : state.starts_frozen;
      ParameterState blank{.shape = state.shape,
                           .initializer = state.initializer,
                           .options = state.options,
                           .compute_dtype = state.compute_dtype,
                           .starts_frozen = is_frozen,
                           .is_adapter = state.is_adapter,
                           .quantizes_transposed = state.quantizes_transposed};
      // One that gets its value from a file has no initializer.
      if (!blank.initializer) blank.initializer = nn::constant(0);
      originals_.emplace_back(&state, std::exchange(state, std::move(blank)));
    }
  }
  BorrowedModel(const BorrowedModel&) = delete;
  BorrowedModel& operator=(const BorrowedModel&) = delete;
  ~BorrowedModel() {
    for (auto& [state, original] : originals_) *state = std::move(original);
  }

 private:
  Scoped<std::shared_ptr<Steering>> steering_;
  std::vector<std::pair<ParameterState*, ParameterState>> originals_;
};

}  // namespace

DryRunReport Trial::run(const std::function<void(const DeviceMesh&)>& program) const {
  const auto on_mesh = [&](World& world) {
    RankContext::current().state<Recording>().is_trial = true;
    const BorrowedModel borrowed(model);
    program(DeviceMesh(world, dims, {.ranks = ranks}));
  };
  return dry_run(world_size, on_mesh, {.rank = ranks[0], .hardware = hardware});
}

std::function<void()> Trial::start_training(const DeviceMesh& mesh) const {
  nn::initialize(model, mesh);
  if (options.optimizer) return options.optimizer();
  const std::vector<DTensor> parameters = model.parameters();
  if (parameters.empty()) return [] {};
  return [optimizer = std::make_shared<nn::AdamW>(parameters)] {
    optimizer->step();
    optimizer->zero_grad();
  };
}

void Trial::take_gradients() const {
  const DTensor loss = step();
  if (!loss.defined() || !loss.needs_grad()) return;
  if (loss.numel() != 1)
    fail("find_plan: the step returns the shape {}; return the loss, one number", loss.shape());
  backward(loss);
}

DryRunReport Trial::judge(const search::Plan& plan, int steps) const {
  return run([&](const DeviceMesh& mesh) {
    plan.apply(model, mesh);
    const std::function<void()> end_step = start_training(mesh);
    for (int i = 0; i < steps; ++i) {
      take_gradients();
      end_step();
    }
  });
}

}  // namespace tessera::detail
