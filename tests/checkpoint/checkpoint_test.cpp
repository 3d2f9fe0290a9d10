#include "tessera/autograd/backward.h"
#include "tessera/checkpoint/detail/pieces.h"
#include "tessera/checkpoint/safetensors.h"
#include "tessera/nn/adamw.h"
#include "tessera/nn/fully_shard.h"
#include "tessera/ops/ops.h"

#include "tests/checkpoint/support.h"
#include "tests/support/drawn_layout.h"
#include "tests/support/tiny_model.h"

namespace tessera::testing {
namespace {

/// Some of the ranks in any order, or a slice of such a mesh.
DeviceMesh draw_mesh(Dice& dice, const World& world) {
  std::vector<int> ranks = dice.permutation(world.size());
  const bool is_slice = dice.one_in(3);
  if (!is_slice && dice.one_in(3)) ranks.resize(1 + dice.below(world.size()));
  const DeviceMesh mesh(world, draw_mesh_shape(dice, std::ssize(ranks)), {.ranks = ranks});
  return is_slice ? mesh[dice.pick(mesh.names())] : mesh;
}

DTensor draw_spread(Dice& dice, const World& world, const Tensor& whole) {
  const DeviceMesh mesh = draw_mesh(dice, world);
  return spread(whole, mesh, DrawnLayout(dice, whole.shape(), mesh.shape()).placements());
}

int64_t bytes_in(const std::string& file) {
  const SafetensorsReader reader = SafetensorsReader::open(file);
  for (const std::string& name : reader.names()) {
    // That is the table of pieces.
    if (!name.empty()) reader.read(name);
  }
  return reader.bytes_read();
}

RANKS_TEST("a checkpoint holds each element once, and each rank loads just its own on any layout") {
  on_ranks({1, 2, 3, 4, 6}, [](World& world) {
    for (int seed = 0; seed < seed_count(12); ++seed) {
      CAPTURE(seed);
      Dice dice(100 * seed + world.size());
      const SharedFolder folder(world);
      CheckpointState saved;
      CheckpointState loaded;
      std::vector<std::pair<DTensor, Tensor>> expected;
      std::map<std::string, Selection> wanted;
      int64_t all_bytes = 0;
      int64_t own_bytes = 0;
      for (const char* name : {"a", "b", "c", "d", "e"}) {
        const Tensor whole =
            iota(draw_shape(dice, 3), static_cast<DType>(dice.below(detail::kDTypeCount)));
        saved.add(name, draw_spread(dice, world, whole));
        const DTensor x = draw_spread(dice, world, Tensor::full(whole.shape(), 1, whole.dtype()));
        loaded.add(name, x);
        expected.emplace_back(x, whole);
        all_bytes += whole.nbytes();
        if (!x.mesh().is_member()) continue;
        wanted[name] = x.local_indices();
        own_bytes += x.local().nbytes();
      }
      save_checkpoint(world, folder.path, saved);
      load_checkpoint(world, folder.path, loaded);
      for (const auto& [x, whole] : expected) CHECK(holds(x, whole));

      const detail::Index index = detail::read_index(folder.path + "/index.json");
      CHECK(detail::read_shards(index, wanted).bytes == own_bytes);
      int64_t written = 0;
      for (const std::string& name : folder.listing()) {
        written += name.ends_with(".safetensors") ? bytes_in(folder.path + "/" + name) : 0;
      }
      CHECK(written == all_bytes);
      world.communicator().barrier().wait();
    }
  });
}

TEST_CASE("a checkpoint loads on another number of ranks") {
  for (int seed = 0; seed < seed_count(30); ++seed) {
    Dice outer(seed);
    const TemporaryFolder folder;
    const Tensor whole = iota(draw_shape(outer, 3));
    simulate(1 + outer.below(8), [&](World& world) {
      Dice dice(seed + 1000);
      save_checkpoint(world, folder / "new/folder/", only(draw_spread(dice, world, whole)));
    });
    simulate(1 + outer.below(8), [&](World& world) {
      Dice dice(seed + 2000);
      const DTensor x = draw_spread(dice, world, Tensor::full(whole.shape(), -1));
      load_checkpoint(world, folder / "new/folder", only(x));
      CHECK(holds(x, whole));
    });
  }
}

TEST_CASE("replicas share the writing") {
  const TemporaryFolder folder;
  simulate(4, [&](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    CheckpointState state;
    for (const std::string name : {"a", "b", "c", "d"}) {
      state.add(name, ones({10}, mesh));
      state.add(name + "-sliced", ones({10}, mesh["tp"], {Shard(0)}));
    }
    save_checkpoint(world, folder.path(), state);
    CHECK(bytes_in(folder / ("data-1/rank-" + std::to_string(world.rank()) + ".safetensors")) ==
          80);
  });
}

RANKS_TEST("a tensor is saved by its own ranks' view of it, and equal copies once") {
  on_ranks({3}, [](World& world) {
    const SharedFolder folder(world);
    // The first rank is outside, and takes the pieces to be even.
    const DeviceMesh stage(world, {2}, {.ranks = {2, 1}});
    const Placements ragged = {world.rank() == 0 ? Shard(0) : Shard(0, Split::sizes({1, 4}))};
    const DeviceMesh own(world, {-1},
                         {.ranks = world.rank() == 2 ? std::vector{2} : std::vector{0, 1}});
    CheckpointState saved;
    saved.add("ragged", spread(iota({5}), stage, ragged));
    saved.add("copies", spread(iota({5}), own, {Shard(0)}));
    saved.add("local", spread(iota({5}), own.local(), {Replicate()}));
    save_checkpoint(world, folder.path, saved);

    const DeviceMesh all(world, {-1});
    std::vector<DTensor> tensors;
    CheckpointState loaded;
    for (const char* name : {"ragged", "copies", "local"}) {
      loaded.add(name, tensors.emplace_back(zeros({5}, all, {Shard(0)})));
    }
    load_checkpoint(world, folder.path, loaded);
    for (const DTensor& x : tensors) CHECK(holds(x, iota({5})));
    const Tensor other = world.rank() == 2 ? Tensor::ones({5}) : iota({5});
    CHECK_ERROR(save_checkpoint(world, folder.path, only(spread(other, own, {Shard(0)}))),
                "'x' differs between the meshes");
  });
}

TEST_CASE("neither the index nor the number of collectives grows with tensors times ranks") {
  struct Cost {
    int64_t index_bytes;
    size_t collectives;
  };
  const auto cost_of = [](int ranks, int tensors) {
    const TemporaryFolder folder;
    const auto counts = simulate(ranks, [&](World& world) {
      const DeviceMesh mesh(world, {-1});
      std::vector<DTensor> held;
      CheckpointState state;
      for (int i = 0; i < tensors; ++i) {
        state.add(std::to_string(i), held.emplace_back(ones({40}, mesh, {Shard(0)})));
      }
      save_checkpoint(world, folder.path(), state);
      load_checkpoint(world, folder.path(), state);
      return world.flight_recorder().entries().size();
    });
    return Cost{std::ssize(read_file(folder / "index.json")), counts[0]};
  };
  const Cost few = cost_of(2, 20);
  const Cost many = cost_of(20, 20);
  // The mesh's size stands twice, and has one more digit.
  CHECK(many.index_bytes == few.index_bytes + 2);
  CHECK(many.collectives == few.collectives);
  CHECK(cost_of(2, 1).collectives == few.collectives);
}

RANKS_TEST("a Partial is saved reduced") {
  on_ranks({3}, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {-1});
    const DTensor x = sum(spread(iota({3, 2}), mesh, {Shard(0)}), 0);
    REQUIRE(!x.layout().pending().empty());
    save_checkpoint(world, folder.path, only(x));
    const DTensor other = sum(ones({3, 2}, mesh, {Shard(0)}), 0);
    load_checkpoint(world, folder.path, only(other));
    CHECK(other.to_vector<float>() == std::vector<float>{6, 9});
  });
}

TEST_CASE("numbers and strings of any bytes come back as they were") {
  const TemporaryFolder folder;
  simulate(2, [&](World& world) {
    const std::vector<std::string> texts = {"", "{\"a\": \"é\\\n\"}", std::string("\xff\0x", 3)};
    for (size_t i = 0; i < texts.size(); ++i) {
      const int64_t numbers[] = {INT64_MIN, 0, INT64_MAX};
      int64_t number = numbers[i];
      std::string text = texts[i];
      CheckpointState state;
      state.add("n\"/..", number);
      state.add("text", text);
      save_checkpoint(world, folder.path(), state);
      number = 5;
      text = "other";
      load_checkpoint(world, folder.path(), state);
      CHECK(number == numbers[i]);
      CHECK(text == texts[i]);
      CHECK(read_checkpoint_text(folder.path(), "text") == texts[i]);
    }
    CHECK_ERROR(read_checkpoint_text(folder.path(), "config"), "index.json", "no string 'config'");
  });
}

TEST_CASE("each rank gets its generator back, and another world the one that is furthest") {
  const TemporaryFolder folder;
  simulate(3, [&](World& world) {
    const GeneratorState own{~uint64_t{0}, uint64_t{5} + world.rank() % 2};
    set_generator_state(own);
    save_checkpoint(world, folder.path(), {});
    manual_seed(1);
    load_checkpoint(world, folder.path(), {});
    CHECK(generator_state() == own);
  });
  simulate(2, [&](World& world) {
    load_checkpoint(world, folder.path(), {});
    CHECK(generator_state() == GeneratorState{~uint64_t{0}, 6});
    manual_seed(world.rank());
    save_checkpoint(world, folder.path(), {});
  });
  simulate(1, [&](World& world) {
    CHECK_ERROR(load_checkpoint(world, folder.path(), {}), "2 ranks", "different seeds");
  });
}

/// The losses of steps with dropout, after resuming from `from` if given. It saves after three.
std::vector<float> train(const World& world, int tp, int steps, const std::string& from,
                         const std::string& to) {
  const DeviceMesh mesh(world, {{"dp", -1}, {"tp", tp}});
  const TinyModel model;
  nn::parallelize(model, mesh["tp"], TinyModel::plan());
  manual_seed(from.size());
  nn::initialize(model, mesh["tp"]);
  nn::AdamW optimizer(model.parameters(), {.lr = 0.05});
  CheckpointState state;
  state.add("model", model);
  state.add("optimizer", optimizer, model);
  if (!from.empty()) load_checkpoint(world, from, state);
  std::vector<float> losses;
  for (int step = 1; step <= steps; ++step) {
    const DTensor y = dropout(model(randint(0, 7, {5}, mesh["tp"])), 0.3);
    const DTensor loss = mean(y * y);
    optimizer.zero_grad();
    backward(loss);
    optimizer.step();
    losses.push_back(loss.item<float>());
    if (step == 3 && !to.empty()) save_checkpoint(world, to, state);
  }
  return losses;
}

RANKS_TEST("training resumes bit for bit on the same mesh, and closely on another") {
  on_ranks({4}, [](World& world) {
    const SharedFolder folder(world);
    std::vector<float> rest = train(world, 2, 7, "", folder.path);
    rest.erase(rest.begin(), rest.begin() + 3);
    CHECK(train(world, 2, 4, folder.path, "") == rest);
    CHECK(distance(Tensor::from(train(world, 4, 4, folder.path, "")), Tensor::from(rest)) < 1e-5);
  });
}

RANKS_TEST("a fully sharded model goes back to the step whose save it trained through") {
  on_ranks({4}, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {{"fsdp", 2}, {"tp", 2}});
    const TinyModel model;
    nn::parallelize(model, mesh["tp"], TinyModel::plan());
    nn::fully_shard(model, mesh["fsdp"]);
    nn::initialize(model, mesh);
    nn::AdamW optimizer(model.parameters(), {.lr = 0.05});
    const auto loss = [&] {
      return mean(exp(model(randint(0, 7, {5}, mesh["fsdp"], {Shard(0)}))));
    };
    const auto three_steps = [&] {
      std::vector<float> losses;
      for (int step = 0; step < 3; ++step) {
        const DTensor value = loss();
        backward(value);
        optimizer.step();
        optimizer.zero_grad();
        losses.push_back(value.item<float>());
      }
      return losses;
    };
    CheckpointState state;
    state.add("model", model);
    state.add("optimizer", optimizer, model);
    three_steps();
    PendingSave pending = save_checkpoint_async(world, folder.path, state);
    const std::vector<float> expected = three_steps();
    pending.wait();
    // These leave gradients and gathered weights behind, which the load must not keep.
    backward(loss());
    loss();
    load_checkpoint(world, folder.path, state);
    CHECK(three_steps() == expected);
  });
}

TEST_CASE("a model that is placed needs no values to be loaded") {
  const TemporaryFolder folder;
  simulate(2, [&](World& world) {
    const DeviceMesh mesh(world, {-1});
    const TinyModel saved;
    const TinyModel loaded;
    nn::initialize(saved, mesh);
    CheckpointState from;
    CheckpointState into;
    from.add("model", saved);
    into.add("model", loaded);
    save_checkpoint(world, folder.path(), from);
    CHECK_ERROR(load_checkpoint(world, folder.path(), into), "'model.body.embedding", "no mesh");
    nn::parallelize(loaded, mesh, TinyModel::plan());
    load_checkpoint(world, folder.path(), into);
    for (size_t i = 0; i < saved.parameters().size(); ++i) {
      CHECK(holds(loaded.parameters()[i], saved.parameters()[i].local()));
    }
  });
}

RANKS_TEST("a background save holds the values of the moment at which it began") {
  on_ranks({1, 3}, [](World& world) {
    const SharedFolder folder(world);
    const Tensor whole = iota({500, 401});
    DTensor x = spread(whole, DeviceMesh(world, {-1}), {Shard(1)});
    int64_t step = 1;
    CheckpointState state = only(x);
    state.add("step", step);
    PendingSave pending = save_checkpoint_async(world, folder.path, state);
    for (; step < 20; ++step) x += 1;
    pending.wait();
    pending.wait();
    load_checkpoint(world, folder.path, state);
    CHECK(step == 1);
    CHECK(holds(x, whole));
  });
}

RANKS_TEST("saves that are dropped or replaced finish in order, and only the last stays") {
  on_ranks({2}, [](World& world) {
    const SharedFolder folder(world);
    DTensor x = zeros({4}, DeviceMesh(world, {-1}), {Shard(0)});
    PendingSave pending;
    for (int i = 0; i < 5; ++i) pending = save_checkpoint_async(world, folder.path, only(x += 1));
    (void)save_checkpoint_async(world, folder.path, only(x += 1));
    load_checkpoint(world, folder.path, only(x += 1));
    CHECK(holds(x, Tensor::full({4}, 6)));
    CHECK(folder.listing() == std::set<std::string>{"index.json", "data-6",
                                                    "data-6/rank-0.safetensors",
                                                    "data-6/rank-1.safetensors"});
  });
}

TEST_CASE("a rank that throws while a save is pending stops the job, and the save is whole") {
  const TemporaryFolder folder;
  const auto program = [&](World& world) {
    const DTensor x = spread(iota({7}), DeviceMesh(world, {-1}), {Shard(0)});
    PendingSave pending = save_checkpoint_async(world, folder.path(), only(x));
    world.communicator().barrier().wait();
    if (world.rank() == 1) throw Error("planted");
    pending.wait();
  };
  CHECK_ERROR(simulate(3, program), "planted");
  simulate(1, [&](World& world) {
    const DTensor x = zeros({7}, DeviceMesh(world, {-1}));
    load_checkpoint(world, folder.path(), only(x));
    CHECK(holds(x, iota({7})));
  });
}

TEST_CASE("a save removes abandoned data, and nothing that is not its own") {
  simulate(1, [](World& world) {
    const SharedFolder folder(world);
    for (const char* name : {"data-3/rank-1.busy", "data-3/.tessera-0.tmp", "data-4/notes.txt",
                             "data-x/rank-0.safetensors"}) {
      const std::filesystem::path path = folder.path + "/" + name;
      std::filesystem::create_directory(path.parent_path());
      write_file(path, "");
    }
    save_checkpoint(world, folder.path, {});
    CHECK(folder.listing() == std::set<std::string>{"index.json", "data-4", "data-4/notes.txt",
                                                    "data-5", "data-x",
                                                    "data-x/rank-0.safetensors"});
  });
}

RANKS_TEST("an export holds each weight whole, and a tied one under its first name") {
  on_ranks({1, 4, 6}, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {{"dp", world.size() == 1 ? 1 : 2}, {"tp", -1}});
    const TinyModel model;
    nn::parallelize(model, mesh["tp"], TinyModel::plan());
    nn::initialize(model, mesh["tp"]);
    CHECK_ERROR(export_safetensors(world, folder.path + "/no/file", model), "no/file",
                "cannot write");
    export_safetensors(world, folder.path + "/model.safetensors", model);
    const SafetensorsReader file = SafetensorsReader::open(folder.path);
    CHECK(file.names().size() == 5);
    for (const nn::NamedParameter& named : model.named_parameters()) {
      if (named.name != "head.weight") {
        CHECK(holds(named.parameter.stored(), file.read(named.name)));
      }
    }
    CHECK(folder.listing() == std::set<std::string>{"model.safetensors"});
  });
}

}  // namespace
}  // namespace tessera::testing
