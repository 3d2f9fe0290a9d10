#include <cstdio>

#include <fcntl.h>
#include <unistd.h>

#include "tessera/nn/sgd.h"
#include "tessera/ops/ops.h"

#include "tests/checkpoint/support.h"

namespace tessera::testing {
namespace {

/// What `program` prints on the standard error, on two ranks and with a folder to save in.
std::string warnings_of(const std::function<void(World&, const std::string&)>& program) {
  const TemporaryFolder folder;
  const int before = dup(STDERR_FILENO);
  const int file = creat((folder / "errors").c_str(), 0600);
  dup2(file, STDERR_FILENO);
  const std::string failure = detail::failure_of(
      [&] { simulate(2, [&](World& world) { program(world, folder / "run"); }); });
  dup2(before, STDERR_FILENO);
  close(file);
  close(before);
  CHECK(failure == "");
  return read_file(folder / "errors");
}

RANKS_TEST("a followed variable is saved and loaded as it is now") {
  on_ranks({1, 3}, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {-1});
    DTensor ema;
    CheckpointState state;
    state.follow("ema", ema);
    CHECK_ERROR(save_checkpoint(world, folder.path, state), "'ema' is undefined");
    ema = zeros({4}, mesh, {Shard(0)});
    ema = ema + 3;
    save_checkpoint(world, folder.path, state);
    ema = ema + 1;
    const DTensor same = ema;
    load_checkpoint(world, folder.path, state);
    CHECK(holds(ema, Tensor::full({4}, 3)));
    CHECK(holds(same, Tensor::full({4}, 4)));
  });
}

TEST_CASE("a load gives a followed variable a new tensor if its own is shared or has a history") {
  simulate(2, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {-1});
    const DTensor w = ones({2}, mesh).requires_grad();
    DTensor ema = w * 5;
    CheckpointState state = only(w, "w");
    state.follow("ema", ema);
    save_checkpoint(world, folder.path, state);
    for (const DTensor& start : {w, w * 2}) {
      ema = start;
      load_checkpoint(world, folder.path, state);
      CHECK(holds(w, Tensor::full({2}, 1)));
      CHECK(holds(ema, Tensor::full({2}, 5)));
    }
    CheckpointState twice = only(w, "w");
    twice.add("ema", w);
    CHECK_ERROR(load_checkpoint(world, folder.path, twice), "'ema' and 'w' differ", "one tensor");
  });
}

RANKS_TEST("a load into a followed variable leaves skipped and unlisted tensors as they are") {
  on_ranks({3}, [](World& world) {
    const SharedFolder folder(world);
    const DTensor w = ones({2}, DeviceMesh(world, {-1}), {Shard(0)}).requires_grad();
    const nn::SGD optimizer({w});
    DTensor a = w.detach() + 1;
    DTensor b = w.detach() + 2;
    CheckpointState state = only(w, "w");
    state.follow("a", a);
    state.follow("b", b);
    save_checkpoint(world, folder.path, state);
    const DTensor unlisted = zeros_like(w).requires_grad();
    a = w;
    b = unlisted;
    CHECK(load_checkpoint(world, folder.path, state, {.ignored = {"w"}}).missing ==
          std::vector<std::string>{"w"});
    CHECK(holds(w, Tensor::full({2}, 1)));
    CHECK(holds(unlisted, Tensor::zeros({2})));
    CHECK(holds(a, Tensor::full({2}, 2)));
    CHECK(holds(b, Tensor::full({2}, 3)));
    CHECK(b.needs_grad());
  });
}

RANKS_TEST("a followed leaf stays with its optimizer") {
  on_ranks({2}, [](World& world) {
    const SharedFolder folder(world);
    DTensor w = ones({3}, DeviceMesh(world, {-1}), {Shard(0)}).requires_grad();
    nn::SGD optimizer({w}, {.lr = 1});
    DTensor best = w.detach() * 5;
    CheckpointState state;
    state.follow("w", w);
    state.follow("best", best);
    save_checkpoint(world, folder.path, state);
    load_checkpoint(world, folder.path, state);
    w.set_grad(ones_like(w));
    optimizer.step();
    CHECK(holds(w, Tensor::zeros({3})));
    best = w;
    CHECK_ERROR(load_checkpoint(world, folder.path, state), "one tensor", "optimizer", "detach");
    CHECK_ERROR(load_checkpoint(world, folder.path, state, {.ignored = {"w"}}), "'best'",
                "optimizer");
  });
}

TEST_CASE("a save warns once of a tensor that only states still hold") {
  const std::string printed = warnings_of([](World& world, const std::string& dir) {
    DTensor ema = zeros({2}, DeviceMesh(world, {-1}));
    const DTensor kept = ema + 1;
    CheckpointState state = only(ema, "ema");
    state.add("kept", kept);
    const CheckpointState copy = state;
    const CheckpointState other = only(ema);
    ema = ema + 1;
    save_checkpoint(world, dir, state);
    save_checkpoint(world, dir, copy);
  });
  CHECK_ERROR(throw Error(printed), "save_checkpoint", "holds 'ema', so", "state.follow");
  CHECK(std::ranges::count(printed, '\n') == 1);
}

TEST_CASE("temporaries, followed variables and changes in place are saved without a warning") {
  CHECK(warnings_of([](World& world, const std::string& dir) {
          DTensor x = zeros({2}, DeviceMesh(world, {-1}));
          DTensor y = x + 1;
          CheckpointState state = only(x);
          state.follow("y", y);
          state.add("temporary", x + 2);
          for (int step = 0; step < 2; ++step) {
            y = y + (x += 1);
            save_checkpoint(world, dir, state);
          }
        }) == "");
}

TEST_CASE("a load warns of a tensor that the program cannot see") {
  const std::string printed = warnings_of([](World& world, const std::string& dir) {
    const DTensor x = zeros({2}, DeviceMesh(world, {-1}));
    CheckpointState state;
    state.add("x", x.detach());
    save_checkpoint(world, dir, state);
    load_checkpoint(world, dir, state);
  });
  CHECK_ERROR(throw Error(printed), "load_checkpoint", "'x'", "will not see");
}

}  // namespace
}  // namespace tessera::testing
