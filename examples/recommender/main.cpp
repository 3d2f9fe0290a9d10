// A small recommender: it learns whether a user will click an item, from the items seen before.
// The batch is cut over dp and the tables over tp, and a step touches only the rows that it uses.
// Start it directly to simulate four ranks, or under mpirun.

#include <cstdio>

#include "examples/recommender/recommender.h"

using namespace tessera;

namespace {

constexpr int64_t kItems = 200'000;
constexpr int64_t kWidth = 16;
constexpr int64_t kBatch = 256;
constexpr int64_t kLongestHistory = 8;
constexpr int64_t kGenres = 4;
constexpr int kSteps = 200;

struct Clicks {
  /// The users' histories one after another, and where each starts.
  DTensor seen;
  DTensor offsets;
  DTensor item;
  DTensor clicked;
};

/// Made-up data. An item's genre is its number modulo `kGenres`, each user sees and clicks one
/// genre, and a few items are far more popular than the rest.
Clicks draw_clicks(const DeviceMesh& mesh) {
  const Placements by_user = {Shard(0), Replicate()};
  const auto popular = [&](const Shape& shape) {
    return (rand(shape, mesh, by_user).pow(24) * (kItems / kGenres - 1)).to(DType::int64) * kGenres;
  };
  const DTensor taste = randint(0, kGenres, {kBatch}, mesh, by_user);
  const DTensor genre = randint(0, kGenres, {kBatch}, mesh, by_user);
  const DTensor lengths = randint(1, kLongestHistory + 1, {kBatch}, mesh, by_user);
  const DTensor padded = popular({kBatch, kLongestHistory}) + taste.unsqueeze(1);
  return {.seen = padded[arange(kLongestHistory, mesh) < lengths.unsqueeze(1)],
          .offsets = lengths.cumsum(0) - lengths,
          .item = popular({kBatch}) + genre,
          .clicked = (genre == taste).to(DType::float32)};
}

void train(World& world) {
  const DeviceMesh mesh(world, {{"dp", -1}, {"tp", world.size() % 2 == 0 ? 2 : 1}});
  const examples::Recommender model(kItems, kWidth);
  nn::parallelize(model, mesh["tp"], {{"history", nn::RowWise()}, {"item", nn::RowWise()}});
  nn::initialize(model, mesh);
  nn::RowWiseAdagrad tables({model.history.weight.stored(), model.item.weight.stored()},
                            {.lr = 0.2});
  nn::AdamW rest(model.score.parameters(), {.lr = 0.02});

  for (int step = 0; step <= kSteps; ++step) {
    const Clicks batch = draw_clicks(mesh);
    const DTensor loss = binary_cross_entropy_with_logits(
        model(batch.seen, batch.offsets, batch.item), batch.clicked);
    loss.backward();
    tables.step();
    rest.step();
    tables.zero_grad();
    rest.zero_grad();
    if (step % 50 != 0) continue;
    const double value = loss.item<double>();
    if (world.rank() == 0) std::printf("step %3d: loss %.3f\n", step, value);
  }
}

}  // namespace

int main(int argc, char** argv) { return launch(argc, argv, train, {.simulated_ranks = 4}); }
