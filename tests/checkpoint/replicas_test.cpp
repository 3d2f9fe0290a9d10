// What is saved is the tensor's value: its replicas agree, and nothing is pending.

#include "tessera/checkpoint/pretrained.h"
#include "tessera/dtensor/local_values.h"
#include "tessera/nn/adamw.h"
#include "tessera/ops/ops.h"

#include "tests/checkpoint/support.h"

namespace tessera::testing {
namespace {

struct Holder : nn::Module {
  explicit Holder(const DTensor& value) : weight(value.shape(), {}) {
    add("w", weight);
    for (int dim = 0; dim < value.mesh().ndim(); ++dim) {
      weight.place("w", value.mesh(), dim, value.placements()[dim]);
    }
    weight.set_value(value);
  }

  nn::Parameter weight;
};

RANKS_TEST("a save and an export refuse replicas that differ, and replace nothing") {
  on_ranks({4}, [](World& world) {
    const SharedFolder folder(world);
    const std::string file = folder.path + "/model.safetensors";
    const DeviceMesh mesh(world, {{"pp", 2}, {"tp", 2}});
    const Holder good(ones({4}, mesh));
    save_checkpoint(world, folder.path, only(good.weight.stored()));
    export_safetensors(world, file, good);
    const std::set<std::string> before = folder.listing();

    const auto check = [&](const DTensor& x, std::string_view dims) {
      CHECK_ERROR(save_checkpoint_async(world, folder.path, only(x)), "'x' differs", dims,
                  "stages");
      CHECK_ERROR(export_safetensors(world, file, Holder(x)), "export_safetensors", "'w' differs");
    };
    const int pp = mesh.coordinate("pp");
    const int tp = mesh.coordinate("tp");
    check(from_local(Tensor::full({2}, pp), mesh, {Replicate(), Shard(0)}), "[pp]");
    // Both halves hold the same two shards, in the other order.
    check(from_local(Tensor::full({2}, pp == tp), mesh, {Replicate(), Shard(0)}), "[pp]");
    check(full({4}, 1.0 * pp, mesh["tp"], {Shard(0)}), "slices of tp");
    check(from_local(Tensor::full({4}, pp), mesh["tp"], {Partial()}), "slices of tp");
    for (int stray = 0; stray < 4; ++stray)
      check(full({4}, world.rank() == stray ? 1.0 : 0.0, mesh), "pp, tp");

    CHECK(folder.listing() == before);
    const DTensor x = zeros({4}, mesh);
    load_checkpoint(world, folder.path, only(x));
    CHECK(holds(x, Tensor::ones({4})));
    CHECK(identical(SafetensorsReader::open(file).read("w"), Tensor::ones({4})));
    world.communicator().barrier().wait();
  });
}

RANKS_TEST("stages with names and meshes of their own are saved") {
  on_ranks({4}, [](World& world) {
    const SharedFolder folder(world);
    DTensor first = full({3}, 1.0, DeviceMesh(world, {2}, {.ranks = {0, 1}}));
    DTensor second = full({3}, 2.0, DeviceMesh(world, {2}, {.ranks = {2, 3}}));
    CheckpointState state = only(first);
    state.add("second", second);
    save_checkpoint(world, folder.path, state);
    first *= 0;
    second *= 0;
    load_checkpoint(world, folder.path, state);
    CHECK(holds(first, Tensor::full({3}, 1)));
    CHECK(holds(second, Tensor::full({3}, 2)));
  });
}

RANKS_TEST("a pending tensor is saved, exported and loaded by its value, and stays pending") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh root(world, {{"dp", 2}, {"tp", 2}});
    const std::pair<ReduceOp, float> cases[] = {
        {ReduceOp::sum, -8}, {ReduceOp::avg, -4}, {ReduceOp::max, -3}, {ReduceOp::min, -5}};
    for (const auto& [op, value] : cases) {
      for (const DeviceMesh& mesh : {root, root["tp"]}) {
        const SharedFolder folder(world);
        Placements placements = {Partial(op)};
        if (mesh.ndim() == 2) placements.insert(placements.begin(), Replicate());
        const auto pending = [&](float term) {
          return from_local(Tensor::full({3}, term), mesh, placements);
        };
        const Tensor whole = Tensor::full({3}, value);
        const Holder saved(pending(root.coordinate("tp") == 0 ? -3 : -5));
        const Holder loaded(pending(1));
        const Holder pretrained(pending(1));
        CheckpointState from;
        CheckpointState into;
        from.add("model", saved);
        into.add("model", loaded);
        save_checkpoint(world, folder.path, from);
        export_safetensors(world, folder.path + "/model.safetensors", saved);
        const SafetensorsReader file = SafetensorsReader::open(folder.path);
        CHECK(identical(file.read("w"), whole));

        // What a read has reduced must not outlive the load.
        (void)loaded.weight.stored().to_vector<float>();
        load_checkpoint(world, folder.path, into);
        load_pretrained(pretrained, mesh, file);
        for (const Holder* holder : {&saved, &loaded, &pretrained}) {
          CHECK(holder->weight.stored().to_vector<float>() == whole.to_vector<float>());
        }
        CHECK(saved.weight.stored().placements() == placements);
        CHECK(loaded.weight.stored().placements() == placements);
        world.communicator().barrier().wait();
      }
    }
  });
}

RANKS_TEST("a pending moment of an optimizer is saved and loaded by its value") {
  on_ranks({3}, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {-1});
    const Holder model(ones({2}, mesh));
    nn::AdamW optimizer(model.parameters());
    CheckpointState state;
    state.add("optimizer", optimizer, model);
    DTensor& moment = optimizer.slots()[0].moments[0];
    moment = sum(spread(iota({3, 2}), mesh, {Shard(0)}), 0);
    save_checkpoint(world, folder.path, state);
    moment = sum(ones({3, 2}, mesh, {Shard(0)}), 0);
    load_checkpoint(world, folder.path, state);
    CHECK(moment.to_vector<float>() == std::vector<float>{6, 9});
  });
}

}  // namespace
}  // namespace tessera::testing
