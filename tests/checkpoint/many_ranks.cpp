// tessera-checkpoint-many-ranks RANKS: saves 873 small tensors, named as those of Llama 8B with two
// moments, on so many simulated ranks, and loads them on three. The index must stay under 1 MB.

#include <chrono>
#include <iostream>

#include <fmt/core.h>

#include "tessera/checkpoint/checkpoint.h"
#include "tessera/collectives/simulate.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/ops/factories.h"

#include "tests/support/files.h"

namespace {

using namespace tessera;

constexpr int kTensors = 873;
constexpr int64_t kColumns = 2;

std::string name_of(int tensor) {
  return fmt::format("optimizer.model.layers.{}.self_attn.projection{}.weight.moment{}",
                     tensor / 27, tensor / 3 % 9, tensor % 3);
}

/// Every rank holds a row of most; a few are uneven, and leave many ranks without.
Shape shape_for(int tensor, int ranks) { return {ranks + (tensor % 9 == 0 ? 5 : 0), kColumns}; }

/// Each element of the checkpoint has a value of its own.
std::vector<int64_t> values_at(int tensor, const Selection& indices) {
  std::vector<int64_t> values;
  for (const int64_t row : indices[0].to_vector()) {
    for (const int64_t column : indices[1].to_vector()) {
      values.push_back((row * kColumns + column) * kTensors + tensor);
    }
  }
  return values;
}

void save(World& world, const std::string& dir) {
  const DeviceMesh mesh(world, {-1});
  std::vector<DTensor> tensors;
  CheckpointState state;
  for (int i = 0; i < kTensors; ++i) {
    const Shape shape = shape_for(i, world.size());
    const Selection own = Layout(shape, mesh.shape(), {Shard(0)}).indices(mesh.coordinate());
    tensors.push_back(detail::wrap(Tensor::from(values_at(i, own), shape_of(own)), mesh,
                                   Layout(shape, mesh.shape(), {Shard(0)})));
    state.add(name_of(i), tensors.back());
  }
  save_checkpoint(world, dir, state);
}

void load(World& world, const std::string& dir, int savers) {
  const DeviceMesh mesh(world, {-1});
  std::vector<DTensor> tensors;
  CheckpointState state;
  for (int i = 0; i < kTensors; ++i) {
    tensors.push_back(
        zeros(shape_for(i, savers), mesh, {Shard(i % 5 == 0 ? 1 : 0)}, {.dtype = DType::int64}));
    state.add(name_of(i), tensors.back());
  }
  load_checkpoint(world, dir, state);
  for (int i = 0; i < kTensors; ++i) {
    if (tensors[i].local().to_vector<int64_t>() != values_at(i, tensors[i].local_indices())) {
      throw Error(name_of(i) + " has other values");
    }
  }
}

double seconds_of(int ranks, const std::function<void(World&)>& program) {
  const auto start = std::chrono::steady_clock::now();
  simulate(ranks, program);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw Error("usage: tessera-checkpoint-many-ranks RANKS");
  const int ranks = std::stoi(argv[1]);
  const testing::TemporaryFolder folder;
  const double saving = seconds_of(ranks, [&](World& world) { save(world, folder.path()); });
  const double loading = seconds_of(3, [&](World& world) { load(world, folder.path(), ranks); });
  const auto bytes = std::filesystem::file_size(folder / "index.json");
  fmt::print(
      "{} tensors: saved on {} ranks in {:.1f} s, loaded on 3 in {:.1f} s; the index has {} "
      "bytes\n",
      kTensors, ranks, saving, loading, bytes);
  return bytes < 1'000'000 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
