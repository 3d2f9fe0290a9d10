// A folder that keeps several checkpoints.

#include "tessera/ops/ops.h"

#include "tests/checkpoint/support.h"

namespace tessera::testing {
namespace {

namespace fs = std::filesystem;
using Steps = std::vector<int64_t>;

/// Saves and loads a tensor that is full of the step's number.
class History {
 public:
  explicit History(const World& world) : folder(world), world_(world), mesh_(world, {-1}) {}

  void save(int64_t step, std::optional<int> keep = {}) const {
    const DTensor x = spread(Tensor::full({5}, step), mesh_, {Shard(0)});
    save_checkpoint_async(world_, folder.path, only(x), {.keep = keep}).wait();
  }

  int64_t load(const std::string& dir) const {
    const DTensor x = zeros({5}, mesh_);
    load_checkpoint(world_, dir, only(x));
    const int64_t step = x.to_vector<int64_t>()[0];
    CHECK(holds(x, Tensor::full({5}, step)));
    return step;
  }

  Steps kept() const {
    Steps steps;
    for (const std::string& dir : kept_checkpoints(folder.path)) steps.push_back(load(dir));
    return steps;
  }

  std::string path(const std::string& name) const { return folder.path + "/" + name; }

  void corrupt(const std::string& name) const {
    folder.alone([&] {
      std::string bytes = read_file(path(name));
      bytes[bytes.size() - 3] ^= 1;
      write_file(path(name), bytes);
    });
  }

  SharedFolder folder;

 private:
  World world_;
  DeviceMesh mesh_;
};

RANKS_TEST("a folder keeps its last checkpoints, as many as it was last told") {
  on_ranks({3}, [](World& world) {
    const History history(world);
    CHECK(history.kept().empty());
    CHECK(kept_checkpoints(history.path("absent")).empty());
    history.save(1);
    history.save(2);
    CHECK(history.kept() == Steps{2});
    history.save(3, 3);
    CHECK(history.kept() == Steps{3, 2});
    history.folder.alone([&] { write_file(history.path("data-2/notes.txt"), "mine"); });
    for (const int step : {4, 5, 6}) history.save(step);
    CHECK(history.kept() == Steps{6, 5, 4});
    CHECK_ERROR(history.save(7, 0), "keep is 0");
    CHECK_ERROR(history.save(7, 1 + world.rank()), "keep = 2", "keep = 1");
    CHECK_ERROR(save_checkpoint(world, history.path("data-5"), {}), "data-5", "older checkpoint");
    history.folder.alone([&] { fs::rename(history.path("data-4"), history.path("best")); });
    history.save(7, 1);
    CHECK(history.kept() == Steps{7});
    CHECK(history.load(history.path("best")) == 4);
    CHECK(read_file(history.path("data-2/notes.txt")) == "mine");
    CHECK(!history.folder.listing().contains("data-6"));
  });
}

RANKS_TEST("the error about a damaged checkpoint names the one before it") {
  on_ranks({2}, [](World& world) {
    for (const std::string damaged : {"index.json", "data-3/rank-1.safetensors"}) {
      for (const bool is_lost : {false, true}) {
        const History history(world);
        for (const int step : {1, 2, 3}) history.save(step, 3);
        history.corrupt(damaged);
        if (is_lost) history.folder.alone([&] { fs::remove(history.path(damaged)); });
        CHECK(kept_checkpoints(history.folder.path).size() == 3);
        CHECK_ERROR(history.load(history.folder.path), damaged,
                    "before it is " + history.path("data-2") + ":");
        CHECK(history.load(history.path("data-2")) == 2);
        history.corrupt("data-2/rank-0.safetensors");
        CHECK_ERROR(history.load(history.path("data-2")), "corrupt", "data-1: load that");
        // No save takes the one good checkpoint before it has made another.
        history.save(4);
        CHECK(history.load(history.folder.path) == 4);
      }
    }
  });
}

TEST_CASE("a state that does not fit is no damage, and nothing older is offered for it") {
  simulate(1, [](World& world) {
    const History history(world);
    for (const int step : {1, 2}) history.save(step, 2);
    const std::string message =
        detail::failure_of([&] { load_checkpoint(world, history.folder.path, {}); });
    CHECK(message.find("no place") != std::string::npos);
    CHECK(message.find("data-1") == std::string::npos);
  });
}

TEST_CASE("after going back as the error advises, the damaged checkpoint goes and the good stays") {
  simulate(2, [](World& world) {
    const History history(world);
    for (const int step : {1, 2}) history.save(step, 2);
    history.corrupt("data-2/rank-0.safetensors");
    history.folder.alone([&] {
      write_file(history.path("index.json"), read_file(history.path("data-1/kept-index.json")));
    });
    CHECK(history.kept() == Steps{1});
    history.save(3);
    CHECK(history.kept() == Steps{3, 1});
  });
}

TEST_CASE("after going back by two, the checkpoints in between are no longer the run's") {
  simulate(1, [](World& world) {
    const History history(world);
    for (const int step : {1, 2, 3}) history.save(step, 3);
    write_file(history.path("index.json"), read_file(history.path("data-1/kept-index.json")));
    for (const int step : {4, 5}) history.save(step);
    CHECK(history.kept() == Steps{5, 4, 1});

    write_file(history.path("index.json"), R"({"format": "tessera-checkpoint", "version": 99})");
    const std::string message = detail::failure_of([&] { history.load(history.folder.path); });
    CHECK(message.ends_with("use a newer one"));
  });
}

TEST_CASE("a save that a kill has left unfinished takes no checkpoint's place") {
  simulate(2, [](World& world) {
    const History history(world);
    for (const int step : {1, 2}) history.save(step, 3);
    history.folder.alone([&] { fs::copy(history.path("data-2"), history.path("data-3")); });
    CHECK(history.kept() == Steps{2, 1});
    history.save(4);
    CHECK(history.kept() == Steps{4, 2, 1});
    CHECK(!history.folder.listing().contains("data-3"));
  });
}

}  // namespace
}  // namespace tessera::testing
