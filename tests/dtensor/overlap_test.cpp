// Work of several collectives that goes on while the rank does something else.

#include "tessera/base/detail/events.h"
#include "tessera/tessera.h"

#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

DTensor terms_of(const Tensor& whole, const DeviceMesh& mesh) {
  return distribute_tensor(whole, mesh, {Shard(0), Partial()}, {.from_own_copy = true});
}

/// For each all-reduce, how many ops ran between its start and the wait for it.
struct OpsBehindAllReduces final : detail::EventSink {
  void on_op(const detail::OpEvent& /*op*/) override { ++ops; }
  void on_collective(const detail::CollectiveEvent& event) override {
    if (event.name == "all_reduce") started[event.number] = ops;
  }
  void on_wait(uint64_t number) override {
    if (started.contains(number)) hidden.push_back(ops - started[number]);
  }

  int ops = 0;
  std::map<uint64_t, int> started;
  std::vector<int> hidden;
};

TEST_CASE("after the wait, a redistribution holds no buffer but its result") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor x = from_local(Tensor::ones({1000}), mesh, {Partial(ReduceOp::max)});
    const int64_t before = memory_stats().bytes_in_use;
    PendingDTensor pending = redistribute_async(x, {Partial()});
    const Tensor term = pending.wait().local();
    CHECK_EQ(memory_stats().bytes_in_use - before, term.storage().bytes());
  });
}

RANKS_TEST("all collectives of an asynchronous plan run without a wait") {
  on_ranks({4, 6}, [](World& world) {
    const DeviceMesh mesh(world, {2, -1});
    const Tensor whole = iota({301, 250});
    const DTensor x = terms_of(whole, mesh);
    const Traffic traffic;
    PendingDTensor pending = redistribute_async(x, {Replicate(), Replicate()});
    // The reduction, and the gather behind it.
    CHECK(traffic.names.size() == 2);
    // One rank has its result before the others have looked at theirs.
    if (world.rank() == 0) pending.wait();
    world.communicator().barrier().wait();
    while (!pending.done()) {
    }
    CHECK(identical(pending.wait().local(), whole));
    CHECK(traffic.names.size() == 3);
  });
}

TEST_CASE("a rank that misses a plan is named, though others wait for those that it holds up") {
  for (const int culprit : {0, 3}) {
    for (const uint64_t seed : {0, 1, 2, 3}) {
      const auto program = [&](World& world) {
        const DTensor x = terms_of(iota({64, 64}), DeviceMesh(world, {2, 2}));
        if (world.rank() != culprit) redistribute_async(x, {Replicate(), Shard(1)}).wait();
      };
      CHECK_ERROR(simulate(4, program, {seed == 0 ? Schedule::sequential : Schedule::seeded, seed}),
                  "rank " + std::to_string(culprit) + " never arrived");
    }
  }
}

RANKS_TEST("under hybrid sharding, backward goes on during the all-reduce among replicas") {
  on_ranks({4}, [](World& world) {
    const auto gradients = [](const DeviceMesh& mesh, std::vector<int>& hidden) {
      manual_seed(3);
      nn::Sequential model;
      for (int i = 0; i < 5; ++i) {
        auto& layer = model.emplace_back<nn::Linear>(7, 7);
        nn::fully_shard(layer, mesh["fsdp"]);
      }
      nn::initialize(model, mesh);
      const DTensor loss = sum(model(randn({8, 7}, mesh, {Shard(0), Shard(0)})));
      {
        const OpsBehindAllReduces watch;
        backward(loss);
        hidden = watch.hidden;
      }
      std::vector<Tensor> all;
      for (const DTensor& weight : model.parameters()) {
        all.push_back(weight.grad().full_tensor().local());
      }
      return all;
    };
    std::vector<int> hidden;
    const std::vector<Tensor> wanted =
        gradients(DeviceMesh(world, {{"dp", 1}, {"fsdp", 4}}), hidden);
    const std::vector<Tensor> got = gradients(DeviceMesh(world, {{"dp", 2}, {"fsdp", 2}}), hidden);
    for (size_t i = 0; i < wanted.size(); ++i) CHECK(distance(got[i], wanted[i]) < 1e-5);
    // Backward has nothing left to do behind the last two.
    REQUIRE(hidden.size() == 5);
    for (int i = 0; i < 3; ++i) CHECK(hidden[i] > 0);
  });
}

}  // namespace
}  // namespace tessera::testing
