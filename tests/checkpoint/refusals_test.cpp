#include <csignal>

#include <nlohmann/json.hpp>
#include <sys/resource.h>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/checkpoint/detail/folder_update.h"
#include "tessera/checkpoint/safetensors.h"
#include "tessera/nn/adamw.h"
#include "tessera/ops/ops.h"

#include "tests/checkpoint/support.h"
#include "tests/support/tiny_model.h"

namespace tessera::testing {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Words = std::initializer_list<std::string_view>;
using Damage = std::function<void(const fs::path&)>;

constexpr const char* kLast = "data-1/rank-2.safetensors";

/// Saves "a", "x" and "step" on three ranks, and damages the folder. Every rank must then throw the
/// same error, though only the last reads the last file, and nothing may change.
void check_refused(const Damage& damage, Words words) {
  on_ranks({3}, [&](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {-1});
    DTensor a = ones({2}, mesh);
    DTensor x = spread(iota({6, 2}), mesh, {Shard(0)});
    int64_t step = 1;
    CheckpointState state = only(x);
    state.add("a", a);
    state.add("step", step);
    save_checkpoint(world, folder.path, state);
    a *= 0;
    x *= 0;
    step = 2;
    manual_seed(77);
    folder.alone([&] { damage(folder.path); });

    const std::string message =
        detail::failure_of([&] { load_checkpoint(world, folder.path, state); });
    CHECK_EQ(missing_words([&] { throw Error(message); }, words), std::string());
    CHECK(message == detail::broadcast_text(world, message, 0));
    CHECK(holds(a, Tensor::full({2}, 0)));
    CHECK(holds(x, Tensor::full({6, 2}, 0)));
    CHECK(step == 2);
    CHECK(generator_state().seed == 77);
  });
}

Damage editing(const std::string& file, const std::function<void(std::string&)>& edit) {
  return [=](const fs::path& dir) {
    std::string bytes = read_file(dir / file);
    edit(bytes);
    write_file(dir / file, bytes);
  };
}

/// Sets a part of the index's body, or removes it for null, and mends the checksum.
Damage setting(const std::string& pointer, const std::string& value) {
  return editing("index.json", [=](std::string& bytes) {
    Json index = Json::parse(bytes);
    const Json change = {{"op", value == "null" ? "remove" : "replace"},
                         {"path", pointer},
                         {"value", Json::parse(value)}};
    index["body"] = index["body"].patch(Json::array({change}));
    index["checksum"] = detail::text("{:016x}", detail::checksum(index["body"].dump()));
    bytes = index.dump();
  });
}

Damage replacing(const std::string& from, const std::string& to) {
  return editing("index.json",
                 [=](std::string& bytes) { bytes.replace(bytes.find(from), from.size(), to); });
}

Damage holding(const std::string& name, const Tensor& tensor) {
  return [=](const fs::path& dir) { save_safetensors(dir / kLast, {{name, tensor}}); };
}

/// Writes the same checkpoint as the first release did, and then damages that.
Damage in_version_1(const Damage& damage) {
  return [=](const fs::path& dir) {
    const auto hex = [](uint64_t sum) { return detail::text("{:016x}", sum); };
    Json body = {{"values", {{"step", 1}}},
                 {"generators", {{{"seed", hex(0)}, {"draws", hex(0)}}}},
                 {"tensors",
                  {{"a", {{"dtype", "float32"}, {"shape", {2}}}},
                   {"x", {{"dtype", "float32"}, {"shape", {6, 2}}}}}}};
    for (int rank = 0; rank < 3; ++rank) {
      const std::string file = detail::text("data-1/rank-{}.safetensors", rank);
      std::map<std::string, Tensor> data;
      const auto add = [&](const std::string& name, const Tensor& whole, const Selection& held) {
        data[name] = whole.select(held).contiguous();
        Json runs;
        for (const Runs& dim : held) {
          runs.push_back(Json::array({{dim.first(), dim.first() + dim.size()}}));
        }
        body["tensors"][name]["pieces"].push_back(
            {{"file", file},
             {"runs", runs},
             {"checksum", hex(detail::checksum(data[name], held, whole.shape()))}});
      };
      if (rank == 0) add("a", Tensor::ones({2}), select_all({2}));
      add("x", iota({6, 2}), {Runs::range(2 * rank, 2 * rank + 2), Runs::range(0, 2)});
      save_safetensors(dir / file, data);
    }
    write_file(dir / "index.json", Json{{"format", "tessera-checkpoint"},
                                        {"version", 1},
                                        {"checksum", hex(detail::checksum(body.dump()))},
                                        {"body", body}}
                                       .dump());
    damage(dir);
  };
}

void check_refused_in_version_1(const Damage& damage, Words words) {
  check_refused(in_version_1(damage), words);
}

void check_refused_in_both(const Damage& damage, Words words) {
  check_refused(damage, words);
  check_refused_in_version_1(damage, words);
}

RANKS_TEST("a load refuses a data file that is cut off, missing or corrupt") {
  check_refused_in_both(editing(kLast, [](std::string& s) { s.pop_back(); }),
                        {kLast, "'x'", "cut off"});
  check_refused_in_both(editing(kLast, [](std::string& s) { s.resize(20); }),
                        {kLast, "'x'", "cut off"});
  check_refused_in_both([](const fs::path& dir) { fs::remove(dir / kLast); },
                        {kLast, "'x'", "No such"});
  check_refused_in_both(editing(kLast, [](std::string& s) { s.back() ^= 1; }),
                        {kLast, "'x'", "corrupt"});
  check_refused_in_both(holding("x", Tensor::from<float>({9, 8, 10, 11}, {2, 2})),
                        {kLast, "'x'", "corrupt"});
}

RANKS_TEST("a load refuses the file of another rank or save, and a damaged table of pieces") {
  const auto taking = [](const fs::path& other) {
    return [=](const fs::path& dir) { write_file(dir / kLast, read_file(dir / other)); };
  };
  check_refused(taking("data-1/rank-1.safetensors"), {kLast, "'x'", "rank 2 wrote"});
  check_refused(taking(source_path("tests/checkpoint/data/version-2/data-1/rank-2.safetensors")),
                {kLast, "'x'", "rank 2 wrote"});
  // The file ends in the offset and the checksum of 'x', and its 16 bytes.
  for (const size_t from_end : {32, 25, 24}) {
    check_refused(editing(kLast, [=](std::string& s) { s[s.size() - from_end] ^= 16; }),
                  {kLast, "'x'", "corrupt"});
  }
}

RANKS_TEST("a load refuses layouts that make no sense, or are not those of the files") {
  check_refused(setting("/tensors/x/mesh", "1"), {"index.json", "'x'", "below 1"});
  check_refused(setting("/tensors/x/replica", "1"), {"index.json", "'x'", "no replica 1"});
  check_refused(setting("/tensors/x/shape", "[4294967296, 4294967296]"), {"index.json", "'x'"});
  check_refused(setting("/meshes/0/shape", "[4]"), {"index.json", "mesh of shape [4]"});
  check_refused(setting("/meshes/0/shape", "[65536, 65536]"), {"index.json", "65536"});
  check_refused(setting("/meshes/0/ranks", "[[0, 3, 0]]"), {"index.json", "rank 0 twice"});
  check_refused(setting("/meshes/0/ranks", "[[1, 3, -1]]"), {"index.json", "ranks of a world"});
  check_refused(setting("/placements/1", R"x("(Shard(2))")x"), {"index.json", "'x'", "Shard(2)"});
  check_refused(setting("/placements/1", R"x("(Partial)")x"), {"index.json", "'x'", "Partial"});
  check_refused(setting("/placements/1", R"x("(Z0)")x"), {".safetensors", "'x'", "corrupt"});
}

RANKS_TEST("a load of version 1 refuses data that is out of place") {
  check_refused_in_version_1(setting("/tensors/x/pieces/2/file", R"("data-1/rank-1.safetensors")"),
                             {"rank-1.safetensors", "'x'", "corrupt"});
  check_refused_in_version_1(holding("x", iota({4})), {kLast, "'x'", "[4]", "[2, 2]"});
  check_refused_in_version_1(holding("x", iota({2, 2}, DType::int32)), {kLast, "'x'", "int32"});
  check_refused_in_version_1(holding("y", iota({2, 2})), {kLast, "no tensor 'x'"});
}

RANKS_TEST("a load of version 1 refuses pieces that overlap, are missing or lie outside") {
  const std::string runs = "/tensors/x/pieces/2/runs/0";
  check_refused_in_version_1(setting(runs, "[[3, 6]]"), {"index.json", "'x'", "overlap"});
  check_refused_in_version_1(setting(runs, "[[3, 5]]"), {"index.json", "'x'", "overlap", "gap"});
  check_refused_in_version_1(setting("/tensors/x/pieces/1", "null"),
                             {"index.json", "'x'", "8 of its 12"});
  check_refused_in_version_1(setting(runs, "[[5, 7]]"), {"index.json", "'x'", "0 to 6"});
  check_refused_in_version_1(setting(runs, "[[5, 6], [4, 5]]"), {"index.json", "'x'", "ascending"});
}

RANKS_TEST("a load of version 1 refuses paths that leave the folder") {
  for (const char* path : {"../data-1/rank-2.safetensors", "/data-1/rank-2.safetensors",
                           "data-1/../../rank-2.safetensors", ""}) {
    check_refused_in_version_1(setting("/tensors/x/pieces/2/file", Json(path).dump()),
                               {"index.json", "'x'", "within this folder"});
  }
}

RANKS_TEST("a load refuses shards that do not make up the whole") {
  on_ranks({2}, [](World& world) {
    const SharedFolder folder(world);
    save_checkpoint(world, folder.path, only(ones({4}, DeviceMesh(world, {-1}), {Shard(0)})));
    // Each takes itself for the first.
    const DeviceMesh mesh(world, {2}, {.ranks = {world.rank(), 1 - world.rank()}});
    CHECK_ERROR(load_checkpoint(world, folder.path, only(ones({4}, mesh, {Shard(0)}))), "'x'",
                "do not make up the whole");
  });
}

RANKS_TEST("a load refuses an index that is missing, cut off, corrupt or too new") {
  check_refused([](const fs::path& dir) { fs::remove(dir / "index.json"); }, {"no checkpoint"});
  check_refused(editing("index.json", [](std::string& s) { s.resize(99); }),
                {"index.json", "cut off"});
  check_refused(replacing(R"("step":1)", R"("step":3)"), {"index.json", "corrupt"});
  check_refused(replacing(R"("version":2)", R"("version":3)"), {"index.json", "version 3"});
}

RANKS_TEST("a load refuses headers that are oversized or deeply nested") {
  const std::string deep(100000, '[');
  check_refused(replacing("[", deep), {"index.json", "nested"});
  check_refused([](const fs::path& dir) { fs::resize_file(dir / "index.json", 100'000'001); },
                {"index.json", "limit"});
  check_refused_in_both(editing(kLast, [](std::string& s) { s[5] = 1; }), {kLast, "'x'", "limit"});
  check_refused_in_both(
      editing(kLast, [&](std::string& s) { s = std::string("\0\1\0\0\0\0\0\0", 8) + deep; }),
      {kLast, "'x'", "nested"});
}

RANKS_TEST("a load refuses a checkpoint with other names, shapes or types") {
  check_refused(setting("/tensors/x", "null"), {"index.json", "'x' is missing"});
  check_refused(setting("/values/step", "null"), {"index.json", "'step' is missing"});
  check_refused(setting("/values", R"({"step": 1, "more": 2})"), {"no place", "'more'"});
  check_refused(setting("/values/step", R"("1")"), {"index.json", "'step' is a string"});
  check_refused(setting("/tensors/x/dtype", R"("int32")"), {"index.json", "'x' is int32"});
  on_ranks({2}, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {-1});
    save_checkpoint(world, folder.path, only(ones({2, 3}, mesh)));
    CHECK_ERROR(load_checkpoint(world, folder.path, {}), "index.json", "no place", "'x'");
    CHECK_ERROR(load_checkpoint(world, folder.path, only(ones({3, 2}, mesh))), "index.json", "'x'",
                "[2, 3]", "[3, 2]");
  });
}

RANKS_TEST("a save refuses a state that differs between the ranks") {
  on_ranks({2}, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 1}});
    int64_t rank = world.rank();
    CheckpointState state;
    state.add("n", rank);
    CHECK_ERROR(save_checkpoint(world, folder.path, state), "rank 1 has the number 'n' = 1", "= 0");
    CHECK_ERROR(save_checkpoint(world, folder.path, only(ones({2}, mesh), rank == 0 ? "a" : "b")),
                "'a'", "'b'");
    for (const DeviceMesh& own : {mesh["tp"], mesh.local()}) {
      CHECK_ERROR(save_checkpoint(world, folder.path, only(full({2}, rank, own))), "'x' differs");
      CHECK(folder.listing().empty());
    }
  });
}

TEST_CASE("a save refuses a state that it cannot name or read") {
  simulate(2, [](World& world) {
    const SharedFolder folder(world);
    const DeviceMesh mesh(world, {-1});
    const DTensor x = ones({2}, mesh).requires_grad();
    CheckpointState twice = only(x);
    twice.add("x", x);
    CHECK_ERROR(save_checkpoint(world, folder.path, twice), "'x' stands twice");
    CHECK_ERROR(save_checkpoint(world, folder.path, only(x, "\xff")), "UTF-8");
    CHECK_ERROR(save_checkpoint(world, folder.path, only(world.rank() == 1 ? DTensor() : x)),
                "'x' is undefined");
    const TinyModel model;
    nn::AdamW optimizer({x});
    CheckpointState empty;
    CheckpointState foreign;
    empty.add("model", model);
    foreign.add("adam", optimizer, model);
    CHECK_ERROR(save_checkpoint(world, folder.path, empty), "no value yet");
    CHECK_ERROR(save_checkpoint(world, folder.path, foreign), "'adam'", "the module lacks");
  });
}

TEST_CASE("a save refuses a folder that is not its to write") {
  const TemporaryFolder folder;
  write_file(folder / "index.json", "{}");
  const detail::FolderUpdate other_job(folder / "busy");
  simulate(2, [&](World& world) {
    CHECK_ERROR(save_checkpoint(world, "", {}), "empty");
    CHECK_ERROR(save_checkpoint(world, folder.path(), {}), "index.json", "another folder");
    CHECK_ERROR(save_checkpoint(world, folder / "index.json/x", {}), "cannot make the folder");
    CHECK_ERROR(save_checkpoint(world, folder / "busy", {}), "another job");
  });
}

/// Makes writes past `bytes` in any file fail, as they do on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit lowered{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &lowered);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

RANKS_TEST("a full disk on one rank fails the save on all, and leaves the previous one whole") {
  on_ranks({3}, [](World& world) {
    for (const int full : {0, 2}) {
      const SharedFolder folder(world);
      DTensor big = ones({1 << 20}, DeviceMesh(world, {1}, {.ranks = {full}}));
      DTensor x = ones({6}, DeviceMesh(world, {-1}), {Shard(0)});
      CheckpointState state = only(x);
      state.add("big", big);
      save_checkpoint(world, folder.path, state);
      const std::set<std::string> before = folder.listing();
      x += 1;
      big += 1;
      {
        std::optional<FileSizeLimit> limit;
        if (world.rank() == full) limit.emplace(1 << 20);
        CHECK_ERROR(save_checkpoint(world, folder.path, state),
                    detail::text("data-2/rank-{}.safetensors: cannot write", full));
        // Nor does one hang that nobody waits for.
        (void)save_checkpoint_async(world, folder.path, state);
      }
      CHECK(folder.listing() == before);
      load_checkpoint(world, folder.path, state);
      CHECK(holds(x, Tensor::full({6}, 1)));
      CHECK(holds(big, Tensor::full({1 << 20}, 1)));
    }
  });
}

}  // namespace
}  // namespace tessera::testing
