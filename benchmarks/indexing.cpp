// Look-ups, selections and sorts.

#include "tessera/tessera.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {
namespace {

constexpr int64_t kRows = 1'000'000;
constexpr int64_t kWidth = 64;
constexpr int64_t kBagSize = 40;

auto bag_sums(int64_t bags) {
  return [=](const Bench& bench) -> Result {
    const DeviceMesh mesh = bench.mesh();
    const DTensor table = randn({kRows, kWidth}, mesh, {Shard(0)});
    const DTensor indices = randint(0, kRows, {bags * kBagSize}, mesh);
    const DTensor offsets = arange(0, bags * kBagSize, kBagSize, mesh);
    const auto work = [&] {
      embedding_bag(indices, table, offsets, {.mode = EmbeddingBagMode::sum});
    };
    return {bench.median_seconds(work, 5), static_cast<double>(bags * kBagSize * kWidth * 4)};
  };
}

/// A data-parallel step on 5,120 ids, whatever the size of the table.
auto table_step(int64_t rows, bool sparse) {
  return [=](const Bench& bench) -> Result {
    const DeviceMesh mesh = bench.mesh();
    const DTensor table = randn({rows, 32}, mesh).requires_grad();
    nn::RowWiseAdagrad optimizer({table});
    return {bench.median_seconds(
                [&] {
                  const DTensor ids = randint(0, rows, {256, 20}, mesh, {Shard(0)});
                  backward(mean(square(embedding(ids, table, {.sparse = sparse}))));
                  optimizer.step();
                  optimizer.zero_grad();
                },
                5),
            256 * 20};
  };
}

/// Forward and backward through a selection. With one threshold its size repeats, so plans are
/// cached.
auto selection_step(int64_t count, bool new_sizes) {
  return [=](const Bench& bench) -> Result {
    const DTensor x = rand({count}, bench.mesh(), {Shard(0)}).requires_grad();
    double threshold = 0.5;
    return {bench.median_seconds(
                [&] {
                  if (new_sizes) threshold += 8 / static_cast<double>(count);
                  const DTensor chosen = x[x > threshold];
                  backward(mean(square(tanh(chosen * 2) - chosen)));
                  x.zero_grad();
                },
                20),
            static_cast<double>(count)};
  };
}

auto sorting(int64_t count) {
  return [=](const Bench& bench) -> Result {
    const DTensor x = randn({count}, bench.mesh(), {Shard(0)});
    return {bench.median_seconds([&] { sort(x); }, 1, 3), static_cast<double>(count)};
  };
}

}  // namespace

Workloads indexing_workloads() {
  return {{"embedding_bag", bag_sums(8192)},
          {"embedding_bag_10x", bag_sums(81'920)},
          {"table_dense", table_step(100'000, false)},
          {"table_sparse", table_step(100'000, true)},
          {"table_sparse_10x", table_step(1'000'000, true)},
          {"selection", selection_step(100'000, true)},
          {"selection_10x", selection_step(1'000'000, true)},
          {"floor_selection", selection_step(100'000, false)},
          {"selection_small", selection_step(4000, true)},
          {"floor_selection_small", selection_step(4000, false)},
          {"sort", sorting(1'000'000)},
          {"sort_10x", sorting(10'000'000)}};
}

}  // namespace tessera::benchmarks
