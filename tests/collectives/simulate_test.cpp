#include "tessera/collectives/simulate.h"

#include <atomic>
#include <set>
#include <thread>

#include "tessera/base/rank_context.h"
#include "tessera/dtensor/distribute.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

constexpr Schedule kSchedules[] = {Schedule::sequential, Schedule::seeded, Schedule::parallel};

/// The order in which four ranks get past three barriers.
std::vector<int> order_of_turns(const SimulateOptions& options) {
  std::vector<int> order;
  const auto program = [&](World& world) {
    for (int i = 0; i < 3; ++i) {
      world.communicator().barrier().wait();
      order.push_back(world.rank());
    }
  };
  simulate(4, program, options);
  return order;
}

/// Runs `first` on rank 0 and `others` on the rest, under each schedule, and expects the words.
void check_disagreement(const std::function<Work(const Communicator&)>& first,
                        const std::function<Work(const Communicator&)>& others,
                        std::initializer_list<std::string_view> words) {
  const auto program = [&](World& world) {
    (world.rank() == 0 ? first : others)(world.communicator()).wait();
  };
  for (const Schedule schedule : kSchedules) {
    for (const int ranks : {2, 5}) {
      CHECK(missing_words([&] { simulate(ranks, program, {schedule}); }, words) == "");
    }
  }
}

TEST_CASE("the three schedules give the same bits") {
  const auto program = [](World& world) {
    const DeviceMesh mesh(world, {2, 3});
    DTensor x = distribute_tensor(iota({301, 205}), mesh, {Partial(), Shard(1)});
    for (int i = 0; i < 3; ++i) {
      x = x.redistribute({Shard(1), Shard(0, Split::zigzag())}).redistribute({Shard(0), Partial()});
    }
    return x.full_tensor().local();
  };
  for (const Schedule schedule : kSchedules) {
    CHECK(identical(simulate(6, program, {schedule, 7}).reconcile(), iota({301, 205})));
  }
}

TEST_CASE("a run repeats exactly, and other seeds give other orders") {
  CHECK(order_of_turns({}) == order_of_turns({}));
  std::set<std::vector<int>> orders;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    orders.insert(order_of_turns({Schedule::seeded, seed}));
    CHECK(orders.contains(order_of_turns({Schedule::seeded, seed})));
  }
  CHECK(orders.size() == 4);
}

TEST_CASE("under the parallel schedule all ranks run at once") {
  std::atomic<int> arrived = 0;
  const auto meet = [&](World&) {
    ++arrived;
    arrived.notify_all();
    for (int seen = arrived; seen < 3; seen = arrived) arrived.wait(seen);
    return arrived.load();
  };
  CHECK(simulate(3, meet, {Schedule::parallel}) == std::vector{3, 3, 3});
}

TEST_CASE("each rank has its own state, and may branch on its number") {
  const std::vector<uint64_t> seeds = simulate(3, [](World& world) {
    if (world.rank() == 1) RankContext::current().generator.seed = 9;
    world.communicator().barrier().wait();
    return RankContext::current().generator.seed;
  });
  CHECK(seeds == std::vector<uint64_t>{0, 9, 0});
}

TEST_CASE("reconcile shows where two ranks differ") {
  const LocalTensor values = simulate(3, [](World& world) {
    return Tensor::from<int>({1, world.rank() / 2});
  });
  CHECK_ERROR(values.reconcile(), "ranks 0 and 2", "element [1] is 0 against 1");
  CHECK_ERROR(values[3], "no rank 3");
  CHECK(to_string(values).starts_with("rank 0: int32[2] [1, 0]\nrank 1:"));
  CHECK_ERROR(simulate(2, [](World& world) { return iota({world.rank()}); }).reconcile(),
              "float32[0]", "float32[1]");
}

TEST_CASE("an exception on one rank stops all and reaches the caller with the rank's number") {
  const auto program = [](World& world) {
    world.communicator().barrier().wait();
    if (world.rank() == 2) throw std::out_of_range("no such thing");
    world.communicator().all_reduce(iota({100000})).wait();
  };
  for (const Schedule schedule : kSchedules) {
    try {
      simulate(4, program, {schedule});
      FAIL("nothing was thrown");
    } catch (const RankError& error) {
      CHECK(error.rank() == 2);
      CHECK(std::string(error.what()) == "rank 2: no such thing");
      CHECK_THROWS_AS(std::rethrow_exception(error.cause()), std::out_of_range);
    }
  }
}

TEST_CASE("a deadlock is reported at once, with what each rank waits for") {
  const auto program = [](World& world) {
    if (world.rank() < 2) world.communicator().receive({3}, DType::int32, 1 - world.rank()).wait();
  };
  for (const Schedule schedule : kSchedules) {
    CHECK_ERROR(simulate(3, program, {schedule}), "deadlock", "rank 0 waits in receive(int32[3])",
                "for rank 1", "rank 1 waits", "finished: [2]");
  }
}

TEST_CASE("a rank that leaves a collective out is named") {
  const auto program = [](World& world) {
    if (world.rank() != 1) world.communicator().all_reduce(iota({3})).wait();
  };
  CHECK_ERROR(simulate(3, program), "all_reduce(float32[3], sum)", "for rank 1", "finished: [1]");
}

TEST_CASE("a message that nobody receives is an error") {
  const auto program = [](World& world) {
    if (world.rank() == 0) world.communicator().send(iota({3}), 1).wait();
  };
  CHECK_ERROR(simulate(2, program), "rank 1 ended without meeting the send(float32[3]) of rank 0");
}

TEST_CASE("ranks that disagree about a collective are told what each called") {
  using Group = const Communicator&;
  const auto sum = [](Group g) { return g.all_reduce(iota({2, 3})); };
  check_disagreement(sum, [](Group g) { return g.barrier(); }, {"all_reduce", "barrier"});
  check_disagreement(sum, [](Group g) { return g.all_reduce(iota({3, 2})); }, {"[2, 3]", "[3, 2]"});
  check_disagreement(sum, [](Group g) { return g.all_reduce(iota({0})); }, {"[2, 3]", "[0]"});
  check_disagreement(sum,
                     [](Group g) {
                       return g.all_reduce(iota({2, 3}, DType::int32));
                     },
                     {"float32", "int32"});
  check_disagreement(sum,
                     [](Group g) {
                       return g.all_reduce(iota({2, 3}), ReduceOp::max);
                     },
                     {"sum", "max"});
  check_disagreement([](Group g) { return g.broadcast(iota({9000}), 0); },
                     [](Group g) { return g.broadcast(iota({9000}), 1); }, {"root 0", "root 1"});
  check_disagreement([](Group g) { return g.all_to_all(iota({10})); },
                     [](Group g) { return g.all_to_all(iota({20})); }, {"all_to_all", "bytes"});
}

TEST_CASE("a receive of another shape than the send is an error") {
  const auto program = [](World& world) {
    const Communicator group = world.communicator();
    (world.rank() == 0 ? group.send(iota({9000}), 1) : group.receive({3}, DType::float32, 0))
        .wait();
  };
  CHECK_ERROR(simulate(2, program), "send(float32[9000])", "receive(float32[3])");
}

TEST_CASE("a tensor that has left its rank can be looked at, but cannot communicate") {
  const std::vector<DTensor> tensors = simulate(4, [](World& world) {
    return distribute_tensor(iota({4}), DeviceMesh(world, {2, 2}), {Shard(0), Shard(0)});
  });
  for (int rank = 0; rank < 4; ++rank) {
    CHECK(tensors[rank].local().item<int>() == rank);
    CHECK(tensors[rank].mesh()["dim1"].coordinate("dim1") == rank % 2);
  }
  CHECK_ERROR(tensors[1].full_tensor(), "simulated rank 1", "outside that rank");
}

TEST_CASE("too few or too many ranks are refused") {
  CHECK_ERROR(simulate(0, [](World&) {}), "0 ranks");
  CHECK_ERROR(simulate(1 << 30, [](World&) { return 1; }), "1 to 4096");
}

TEST_CASE("a simulated rank may run on all the cores of the process, after a wait too") {
  const int cores = available_cores();
  for (const Schedule schedule : {Schedule::sequential, Schedule::seeded}) {
    const auto fewest_cores = [cores](World& world) {
      int fewest = cores;
      for (int turn = 0; turn < 4; ++turn) {
        world.communicator().barrier().wait();
        fewest = std::min(fewest, available_cores());
      }
      return fewest;
    };
    CHECK_EQ(simulate(5, fewest_cores, {.schedule = schedule}), std::vector(5, cores));
  }
}

// The thread sanitizer takes minutes over so many threads at once.
TEST_CASE("the simulator holds 1,024 ranks" *
          doctest::skip(std::getenv("TESSERA_TEST_PARALLEL") != nullptr)) {
  const std::vector<bool> right = simulate(1024, [](World& world) {
    const Communicator all = world.communicator();
    const Tensor rank = Tensor::full({1}, world.rank());
    const bool summed = all.all_reduce(rank).wait().item<int>() == 1023 * 512;
    const bool gathered = identical(all.all_gather(rank).wait(), iota({1024}));
    const DeviceMesh mesh(world, {32, 32});
    const DTensor x =
        distribute_tensor(world.rank() == 0 ? iota({32, 32}) : Tensor(), mesh, {Shard(0), Shard(1)})
            .redistribute({Shard(1), Shard(0)});
    const bool turned = x.local().item<int>() == world.rank() % 32 * 32 + world.rank() / 32;
    return summed && gathered && turned && identical(x.full_tensor().local(), iota({32, 32}));
  });
  CHECK(right == std::vector<bool>(1024, true));
}

TEST_CASE("another thread may free a rank's tensors while the rank allocates") {
  simulate(1, [](World&) {
    const int64_t before = memory_stats().bytes_in_use;
    {
      std::vector<Tensor> shared(2000);
      for (Tensor& x : shared) x = Tensor::empty({16});
      const std::jthread other([copies = shared]() mutable { copies.clear(); });
      for (Tensor& x : shared) x = Tensor::empty({16});
    }
    CHECK_EQ(memory_stats().bytes_in_use, before);
  });
}

}  // namespace
}  // namespace tessera::testing
