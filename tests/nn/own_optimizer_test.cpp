#include <cmath>

#include "tessera/tessera.h"

#include "tests/checkpoint/support.h"
#include "tests/support/tiny_model.h"

namespace tessera::testing {
namespace {

/// Its state has another shape than the parameter, starts at 1, and comes back as a pending sum.
class RowScaled : public nn::Optimizer {
 public:
  explicit RowScaled(const std::vector<DTensor>& parameters) : Optimizer("RowScaled") {
    add_group(parameters);
  }
  void add_group(const std::vector<DTensor>& parameters) {
    add_parameters(parameters, [](const DTensor& value) {
      return std::vector{ones_like(sum(value, {-1}, {.keepdim = true}))};
    });
  }

 private:
  DTensor update_parameter(const ParameterStep& step) override {
    step.state[0] = sum(square(step.grad), {-1}, {.keepdim = true}) + step.state[0];
    const double rate = step.lr_factor * (step.group + 1) / static_cast<double>(step.steps);
    return step.value - rate * step.grad / sqrt(step.state[0]);
  }
};

struct Scripted : nn::Optimizer {
  using Optimizer::ParameterStep;

  explicit Scripted(const DTensor& w) : Optimizer("Scripted") {
    add_parameters({w}, [](const DTensor& value) { return std::vector{zeros_like(value)}; });
  }
  DTensor update_parameter(const ParameterStep& step) override { return script(step); }

  std::function<DTensor(const ParameterStep&)> script;
};

/// A subclass as the first release allowed it.
struct Fused : nn::Optimizer {
  Fused(const DTensor& w, bool uses_ops) : Optimizer("Fused"), uses_ops(uses_ops) {
    add_slots({w}, 0);
  }
  void check_options() const override {}
  void update(int /*group*/, const std::vector<Update>& updates,
              double /*lr_factor*/) const override {
    if (uses_ops) {
      const NoGrad unrecorded;
      DTensor w = slots()[0].parameter;
      w -= w.grad();
    } else {
      Tensor copy = updates[0].parameter;
      copy.mutable_data<float>()[0] = 7;
    }
  }

  bool uses_ops;
};

Tensor whole(const DTensor& x) { return x.detach().full_tensor().local(); }

/// Trains from `first` to before `last`, from and to the checkpoint in `dir` if there is one.
Tensor trained_weight(const DeviceMesh& mesh, bool fully_sharded, int first, int last,
                      const std::string& dir) {
  manual_seed(1);
  TinyModel model;
  nn::parallelize(model, mesh["tp"], TinyModel::plan());
  if (fully_sharded) nn::fully_shard(model, mesh["dp"]);
  nn::initialize(model, mesh);
  RowScaled optimizer(model.parameters());
  CheckpointState state;
  state.add("model", model);
  state.add("optimizer", optimizer, model);
  if (first > 0) load_checkpoint(mesh.world(), dir, state);
  for (int step = first; step < last; ++step) {
    const DTensor tokens = arange(5, mesh, {Shard(0), Replicate()}) + step % 2;
    backward(cross_entropy(model(tokens), 6 - tokens), {.reduce_gradients = false});
    optimizer.step(0.3);
    optimizer.zero_grad();
  }
  if (first == 0 && !dir.empty()) save_checkpoint(mesh.world(), dir, state);
  return whole(model.embedding.weight.stored());
}

RANKS_TEST("an optimizer in DTensor ops trains cut, pending, half and frozen parameters") {
  on_ranks({1, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    for (const Placement& placement : Placements{Replicate(), Shard(0), Shard(1), Partial()}) {
      for (const DType dtype : {DType::float32, DType::bfloat16}) {
        const DTensor w = ones({5, 2}, mesh, {placement}, {.dtype = dtype}).requires_grad();
        const DTensor late = ones({5, 2}, mesh, {placement});
        const Layout layout(w.shape(), mesh.shape(), {placement});
        RowScaled optimizer({w});
        optimizer.add_group({late});
        backward(sum(2 * w));
        optimizer.step(0.75);
        CHECK(optimizer.slots()[1].steps == 0);
        backward(sum(2 * late.requires_grad()));
        optimizer.step(0.75);
        // A row adds 8 to its state at each step.
        const double wanted = 1 - 0.75 * 2 / 3 - 0.375 * 2 / std::sqrt(17.0);
        CHECK(distance(whole(w).to(DType::float32), Tensor::full({5, 2}, wanted)) <
              (dtype == DType::float32 ? 1e-6 : 1e-3));
        CHECK(distance(whole(late), Tensor::full({5, 2}, 1 - 1.5 * 2 / 3)) < 1e-6);
        CHECK(distance(whole(optimizer.slots()[0].moments[0]), Tensor::full({5, 1}, 17)) == 0);
        CHECK((w.layout() == layout && w.dtype() == dtype && w.is_leaf() && w.needs_grad()));
      }
    }
  });
}

RANKS_TEST("its state and step counts resume on another mesh") {
  on_ranks({4}, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh one(world, {{"dp", 1}, {"tp", 1}}, {.ranks = {world.rank()}});
    const Tensor wanted = trained_weight(one, false, 0, 4, "");
    const Tensor halfway =
        trained_weight(DeviceMesh(world, {{"dp", 2}, {"tp", 2}}), true, 0, 2, folder.path);
    CHECK(distance(halfway, wanted) > 1e-3);
    for (const int dp : {1, 4}) {
      CHECK(distance(trained_weight(DeviceMesh(world, {{"dp", dp}, {"tp", -1}}), false, 2, 4,
                                    folder.path),
                     wanted) < 1e-5);
    }
  });
}

TEST_CASE("a subclass that would train or resume wrongly is refused") {
  simulate(1, [](World& world) {
    DTensor w = ones({3}, DeviceMesh(world, {-1})).requires_grad();
    w.set_grad(ones_like(w));
    Scripted optimizer(w);
    optimizer.script = [](const auto& step) { return sum(step.value); };
    CHECK_ERROR(optimizer.step(), "Scripted", "returned", "[3]");
    optimizer.script = [](const auto& step) {
      return step.value - (step.state[0] = sum(step.grad));
    };
    CHECK_ERROR(optimizer.step(), "made as (float32[3])", "now (float32[])");
    optimizer.script = [&](const auto& step) { return w -= step.grad; };
    CHECK_ERROR(optimizer.step(), "wrote to the parameter");
    CHECK_ERROR(Fused(w, false).step(), "Fused", "changed no parameter", "update_parameter");
    struct Empty : nn::Optimizer {
      Empty() : Optimizer("Empty") {}
    };
    CHECK_ERROR(Empty().step(), "Empty", "add_parameters");
  });
}

RANKS_TEST("a subclass that overrides update with DTensor ops trains") {
  on_ranks({2}, [](World& world) {
    for (const Placement& placement : Placements{Shard(0), Partial()}) {
      const DTensor w = ones({3}, DeviceMesh(world, {-1}), {placement}).requires_grad();
      backward(sum(3 * w));
      Fused(w, true).step();
      CHECK(w.to_vector<float>() == std::vector<float>(3, -2));
    }
  });
}

}  // namespace
}  // namespace tessera::testing
