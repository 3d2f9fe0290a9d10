#include <cstdlib>
#include <thread>

#include "tessera/checkpoint/detail/save_job.h"
#include "tessera/ops/ops.h"

#include "tests/checkpoint/support.h"

namespace tessera::testing {
namespace {

/// A save lets go of its data before it reports that it has written. This data holds the writer up
/// there, as a stuck disk would, until the save's folder has been cleared away.
class StuckData final : public detail::Allocator {
 public:
  explicit StuckData(std::filesystem::path busy_file) : busy_file_(std::move(busy_file)) {}

  Tensor tensor() { return {detail::Storage(&block_), {1}, DType::float32}; }

  void free(detail::Storage::Block* /*block*/) override {
    while (std::filesystem::exists(busy_file_)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

 private:
  std::filesystem::path busy_file_;
  float value_ = 0;
  detail::Storage::Block block_{1,   reinterpret_cast<std::byte*>(&value_), 4, this, Device::cpu,
                                true};
};

/// While it lives, whatever reads `TESSERA_TIMEOUT` gets a millisecond.
class ShortTimeout {
 public:
  ShortTimeout() {
    if (const char* set = std::getenv(kName)) before_ = set;
    setenv(kName, "0.001", 1);
  }
  ShortTimeout(const ShortTimeout&) = delete;
  ShortTimeout& operator=(const ShortTimeout&) = delete;
  ~ShortTimeout() { before_ ? setenv(kName, before_->c_str(), 1) : unsetenv(kName); }

 private:
  static constexpr const char* kName = "TESSERA_TIMEOUT";
  std::optional<std::string> before_;
};

TEST_CASE("a save gives up on a rank that does not finish writing, and keeps the last checkpoint") {
  constexpr int64_t kLarge = 1 << 23;
  const TemporaryFolder folder;
  StuckData stuck(folder / "data-2/rank-1.busy");
  std::optional<ShortTimeout> timeout;
  simulate(3, [&](World& world) {
    const DeviceMesh mesh(world, {-1});
    save_checkpoint(world, folder.path(), only(full({4}, 7.5, mesh, {Shard(0)})));
    // The simulator has read its own deadline by now.
    if (world.rank() == 0) timeout.emplace();
    world.communicator().barrier().wait();

    // Rank 1 is stuck after writing. Rank 2 is slow, and finds the folder gone.
    detail::Snapshot snapshot;
    snapshot.manifest.generators = {RankContext::current().generator};
    snapshot.tensor_count = 2;
    if (world.rank() == 1) snapshot.pieces["x"] = {stuck.tensor(), {Runs{{0, 1}}}, {1}, 1};
    if (world.rank() == 2) {
      snapshot.pieces["large"] = {Tensor::zeros({kLarge}), {Runs{{0, kLarge}}}, {kLarge}, 0};
    }
    const auto job = detail::SaveJob::start(world, folder.path(), std::move(snapshot));
    CHECK_ERROR(job->wait(), "gave up after 0.001 s", "waiting for rank 1", "TESSERA_TIMEOUT");

    const DTensor x = zeros({4}, mesh);
    load_checkpoint(world, folder.path(), only(x));
    CHECK(holds(x, Tensor::full({4}, 7.5)));
  });
}

}  // namespace
}  // namespace tessera::testing
