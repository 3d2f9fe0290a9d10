#include "tessera/search/detail/trial.h"

#include "tessera/autograd/backward.h"
#include "tessera/base/detail/format.h"
#include "tessera/collectives/detail/trial_world.h"
#include "tessera/dtensor/detail/tensor_state.h"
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

Hardware hardware_of(const World& world, Device device) {
  if (own_hardware()) return *own_hardware();
  Hardware hardware = load_hardware(device == Device::cuda ? "h100" : "cpu");
  hardware.ranks_per_host = 1;
  while (hardware.ranks_per_host < world.size() &&
         world.host_of(hardware.ranks_per_host) == world.host_of(0))
    ++hardware.ranks_per_host;
  return hardware;
}

DryRunReport Trial::run(const std::function<void(const DeviceMesh&)>& program, int rank) const {
  on_progress();
  const auto on_mesh = [&](World& world) {
    const Scoped<std::optional<World>> trying(trial_world(), world);
    const BorrowedModel borrowed(model);
    program(DeviceMesh(world, dims, {.ranks = ranks}));
  };
  return dry_run(world_size, on_mesh, {.rank = ranks.at(rank), .hardware = hardware});
}

std::function<void()> Trial::start_training(const DeviceMesh& mesh) const {
  nn::initialize(model, mesh);
  if (options.optimizer) {
    std::function<void()> end_step = options.optimizer();
    if (!end_step)
      fail(
          "find_plan: options.optimizer returns an empty function; return one that steps the "
          "optimizers");
    return end_step;
  }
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
  // A step that has run backward itself has freed the graph.
  const Node& last = *state_of(loss).history.node;
  if (last.gradient || last.kind == Node::Kind::leaf) backward(loss);
}

DryRunReport Trial::judge(const search::Plan& plan, int steps, int rank) const {
  const auto train = [&](const DeviceMesh& mesh) {
    plan.apply(model, mesh);
    const std::function<void()> end_step = start_training(mesh);
    for (int i = 0; i < steps; ++i) {
      take_gradients();
      end_step();
    }
  };
  return run(train, rank);
}

}  // namespace tessera::detail
