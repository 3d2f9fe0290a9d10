#include "tessera/autograd/backward.h"
#include "tessera/checkpoint/pretrained.h"
#include "tessera/nn/adamw.h"
#include "tessera/nn/layers.h"
#include "tessera/nn/parallelize.h"
#include "tessera/ops/ops.h"

#include "tests/checkpoint/support.h"

namespace tessera::testing {
namespace {

using Names = std::vector<std::string>;

/// Placed, but without values.
struct Net : nn::Module {
  Net(const DeviceMesh& mesh, int64_t classes, double fill, const std::string& head_name = "head")
      : body(3, 5, {.bias = false, .initializer = nn::constant(fill)}),
        head(5, classes, {.bias = false, .initializer = nn::constant(fill)}) {
    add("body", body);
    add(head_name, head);
    nn::parallelize(*this, mesh, {{"body", nn::ColumnWise{}}, {head_name, nn::RowWise{}}});
  }

  /// Whether the body and the head are filled with these.
  bool is(double in_body, double in_head) const {
    return holds(body.weight.stored(), Tensor::full(body.weight.shape(), in_body)) &&
           holds(head.weight.stored(), Tensor::full(head.weight.shape(), in_head));
  }

  nn::Linear body;
  nn::Linear head;
};

CheckpointState state_of(const Net& net, const std::string& name) {
  CheckpointState state;
  state.add(name, net);
  return state;
}

/// A model of ones with two classes, its optimizer and a step.
void save_training(const World& world, const DeviceMesh& mesh, const std::string& dir) {
  const Net net(mesh, 2, 1);
  nn::initialize(net, mesh);
  nn::AdamW optimizer({net.head.weight.stored()});
  int64_t step = 7;
  CheckpointState state = state_of(net, "model");
  state.add("optimizer", optimizer, net);
  state.add("step", step);
  manual_seed(1);
  save_checkpoint(world, dir, state);
  export_safetensors(world, dir + "/model.safetensors", net);
}

RANKS_TEST("the model alone loads from a training checkpoint") {
  on_ranks({1, 3}, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {-1});
    save_training(world, mesh, folder.path);
    const Names rest = {"optimizer.head.weight.moment0", "optimizer.head.weight.moment1",
                        "optimizer.head.weight.steps", "step"};
    const auto check = [&](const std::string& name, const PartialLoadOptions& part) {
      const Net net(mesh, 2, 9);
      manual_seed(5);
      const SkippedNames skipped = load_checkpoint(world, folder.path, state_of(net, name), part);
      CHECK(net.is(1, 1));
      CHECK(skipped.unused == rest);
      CHECK(skipped.missing.empty());
      CHECK(generator_state().seed == 5);
    };
    check("model", {.allow_unused = true});
    check("model", {.ignored = {"optimizer", "step"}});
    check("model", {.ignored = {"optimizer.*.weight", "step"}});
    check("", {.strip_prefix = "model.", .allow_unused = true});
    check("", {.strip_prefix = "model", .allow_unused = true});
  });
}

RANKS_TEST("a backbone loads into a model with a new head, which gets its initializer's value") {
  on_ranks({1, 3}, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {-1});
    save_training(world, mesh, folder.path);
    for (const char* pattern : {"head", "model.head"}) {
      const Net net(mesh, 4, 9);
      const SkippedNames skipped =
          load_checkpoint(world, folder.path, state_of(net, ""),
                          {.strip_prefix = "model.", .ignored = {pattern, "optimizer", "step"}});
      CHECK(net.is(1, 9));
      CHECK(skipped.missing == Names{"head.weight"});
      CHECK(skipped.unused[0] == "model.head.weight");
    }

    const SafetensorsReader file = SafetensorsReader::open(folder.path);
    const Net wider(mesh, 4, 9);
    CHECK(to_string(load_pretrained(wider, mesh, file, {}, {.ignored = {"head"}})) ==
          "stored but not loaded: head.weight\nleft without a stored value: head.weight\n");
    CHECK(wider.is(1, 9));
    CHECK(file.bytes_read() == wider.body.weight.stored().local().nbytes());

    const Net renamed(mesh, 4, 9, "classifier");
    const PartialLoadOptions loose{.allow_unused = true, .allow_missing = true};
    const SkippedNames skipped =
        load_pretrained(renamed, mesh, file, {.dtype = DType::float64}, loose);
    CHECK(skipped.unused == Names{"head.weight"});
    CHECK(skipped.missing == Names{"classifier.weight"});
    CHECK(renamed.head.weight.stored().dtype() == DType::float64);

    // A head that has a value keeps it.
    wider.head.weight.set_value(zeros({4, 5}, mesh));
    load_pretrained(wider, mesh, file, {}, {.ignored = {"head"}});
    CHECK(wider.is(1, 0));
    world.communicator().barrier().wait();
  });
}

TEST_CASE("a stripped name wins over the same name without the prefix") {
  const TemporaryFolder folder;
  save_safetensors(folder / "model.safetensors", {{"body.weight", Tensor::full({5, 3}, 1)},
                                                  {"ema.body.weight", Tensor::full({5, 3}, 2)},
                                                  {"head.weight", Tensor::full({2, 5}, 3)}});
  simulate(2, [&](World& world) {
    const DeviceMesh mesh(world, {-1});
    const Net net(mesh, 2, 9);
    const SkippedNames skipped =
        load_pretrained(net, mesh, SafetensorsReader::open(folder.path()), {},
                        {.strip_prefix = "ema.", .allow_unused = true});
    CHECK(net.is(2, 3));
    CHECK(skipped.unused == Names{"body.weight"});
  });
}

RANKS_TEST("a partial load refuses what its options do not cover, and changes nothing") {
  on_ranks({2}, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {-1});
    save_training(world, mesh, folder.path);
    const Net net(mesh, 4, 9);
    nn::initialize(net, mesh);
    const auto load = [&](const std::string& name, const PartialLoadOptions& part) {
      load_checkpoint(world, folder.path, state_of(net, name), part);
    };
    const PartialLoadOptions loose{.allow_unused = true, .allow_missing = true};
    CHECK_ERROR(load("model", {}), "no place", "PartialLoadOptions");
    CHECK_ERROR(load("model", {.ignored = {"model.head", "optimizer"}}), "no place", "'step'");
    CHECK_ERROR(load("model", loose), "'model.head.weight'", "[2, 5]", "[4, 5]");
    CHECK_ERROR(load("net", {.allow_unused = true}), "'net.body.weight' is missing");
    CHECK_ERROR(load("net", loose), "nothing would be loaded", "'net.body.weight'");
    CHECK_ERROR(load("", {.strip_prefix = "module."}), "'module.'", "strip_prefix");
    CHECK_ERROR(load("model", {.ignored = {"model.hea"}, .allow_unused = true}), "'model.hea' in");
    const Names own = world.rank() == 0 ? Names{"model.head"} : Names{"model.head", "model.body"};
    CHECK_ERROR(load("model", {.ignored = own, .allow_unused = true}), "index.json");
    CHECK(net.is(9, 9));
  });
}

/// Trains up to step `last`, with the body frozen after step 2, and returns the head. It resumes
/// from step `first` in `dir` unless that is 0, and saves there at the end.
std::vector<float> train_steps(const World& world, const std::string& dir, int first, int last,
                               bool lists_frozen) {
  const DeviceMesh mesh(world, {-1});
  const Net net(mesh, 2, 0.5);
  nn::initialize(net, mesh);
  const DTensor body = net.body.weight.stored().requires_grad(first == 0);
  nn::AdamW optimizer(lists_frozen ? std::vector{body, net.head.weight.stored()} : net.parameters(),
                      {.lr = 0.1});
  CheckpointState state = state_of(net, "model");
  state.add("optimizer", optimizer, net);
  manual_seed(first);
  if (first > 0) load_checkpoint(world, dir, state);
  for (int step = first + 1; step <= last; ++step) {
    if (step > 2) body.requires_grad(false);
    const DTensor y = net.head(net.body(randn({4, 3}, mesh)));
    backward(mean(y * y));
    optimizer.step();
    optimizer.zero_grad();
  }
  save_checkpoint(world, dir, state);
  return net.head.weight.stored().to_vector<float>();
}

RANKS_TEST("a layer that was frozen mid-run resumes, whether the optimizer lists it or not") {
  on_ranks({1, 2}, [](World& world) {
    const SharedFolder folder(world);
    const std::vector<float> unbroken = train_steps(world, folder.path, 0, 7, true);
    for (const bool second : {false, true}) {
      for (const bool third : {false, true}) {
        train_steps(world, folder.path, 0, 3, true);
        train_steps(world, folder.path, 3, 5, second);
        CHECK(train_steps(world, folder.path, 5, 7, third) == unbroken);
      }
    }
  });
}

TEST_CASE("only a frozen parameter may lack its moments, which then start anew") {
  simulate(2, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {-1});
    save_training(world, mesh, folder.path);
    const Net net(mesh, 2, 9);
    nn::initialize(net, mesh);
    nn::AdamW optimizer(net.parameters());
    backward(sum(net.head(net.body(ones({1, 3}, mesh)))));
    optimizer.step();
    int64_t step = 0;
    CheckpointState state = state_of(net, "model");
    state.add("optimizer", optimizer, net);
    state.add("step", step);
    CHECK_ERROR(load_checkpoint(world, folder.path, state), "body.weight.moment0' is missing");
    net.body.weight.stored().requires_grad(false);
    CHECK(load_checkpoint(world, folder.path, state, {}).missing.size() == 3);
    CHECK(optimizer.slots()[0].steps == 0);
    CHECK(holds(optimizer.slots()[0].moments[1], Tensor::zeros({5, 3})));
  });
}

}  // namespace
}  // namespace tessera::testing
