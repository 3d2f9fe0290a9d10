// What every back end promises beyond the values: bits, progress, ownership and clear refusals.

#include <chrono>
#include <cmath>
#include <numeric>
#include <thread>

#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

/// Values of many magnitudes, whose sum depends on the order of the terms.
Tensor ragged_values(int rank, int64_t count, DType dtype) {
  std::vector<double> values;
  for (int64_t i = 0; i < count; ++i) {
    values.push_back(std::sin(static_cast<double>(i * 7 + rank)) * std::pow(4, (i + rank) % 6));
  }
  return Tensor::from(values).to(dtype);
}

RANKS_TEST("a broadcast in the group [3, 2] counts its root in that order") {
  on_ranks({4, 6}, [](World& world) {
    if (world.rank() != 2 && world.rank() != 3) return;
    const Communicator group = world.group({3, 2});
    CHECK(group.rank() == 3 - world.rank());
    CHECK(group.broadcast(Tensor::full({}, world.rank()), 0).wait().item<int>() == 3);
  });
}

TEST_CASE("a large group gathers and reduces uneven data of any size") {
  simulate(11, [](World& world) {
    const Communicator group = world.communicator();
    for (const int64_t width : {0, 3, 3000}) {
      const Communicator::Rows rows = {0, 2, 1, 0, 3, 1, 1, 2, 0, 1, 1};
      const int64_t first = std::accumulate(rows.begin(), rows.begin() + world.rank(), int64_t{0});
      const Tensor whole = iota({12, width});
      CHECK(identical(group.all_gather(whole.narrow(0, first, rows[world.rank()]), rows).wait(),
                      whole));
      const Tensor term = world.rank() == 7 ? whole : Tensor::full(whole.shape(), 0);
      CHECK(identical(group.all_reduce(term).wait(), whole));
    }
  });
}

RANKS_TEST("max and min keep a NaN, whichever member and position holds it") {
  on_ranks({2, 3, 4, 6}, [](World& world) {
    std::vector<float> values(67 * world.size() + 1, static_cast<float>(world.rank()));
    for (size_t i = world.rank(); i + 1 < values.size(); i += world.size()) values[i] = NAN;
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
      for (const ReduceOp op : {ReduceOp::max, ReduceOp::min}) {
        std::vector<float> expected(values.size(), NAN);
        expected.back() = op == ReduceOp::max ? static_cast<float>(world.size() - 1) : 0;
        Work work = world.communicator().all_reduce(Tensor::from(values).to(dtype), op);
        CHECK(distance(work.wait(), Tensor::from(expected)) == 0);
      }
    }
  });
}

RANKS_TEST("all members, and all ways of reducing, give the same bits") {
  on_ranks({2, 3, 4, 6}, [](World& world) {
    const Communicator group = world.communicator();
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
      for (const int64_t count : {12, 24000}) {
        const Tensor x = ragged_values(world.rank(), count, dtype);
        const Tensor sum = group.all_reduce(x).wait();
        CHECK(identical(sum, group.broadcast(sum, 0).wait()));
        CHECK(identical(sum, group.all_gather(group.reduce_scatter(x).wait()).wait()));
      }
    }
  });
}

RANKS_TEST("half types are summed in float32") {
  on_ranks({3, 4, 6}, [](World& world) {
    // In bfloat16, 256 + 1 is 256.
    const Tensor x = Tensor::full({}, world.rank() == 0 ? 256 : world.rank() < 3, DType::bfloat16);
    CHECK(world.communicator().all_reduce(x).wait().item<float>() == 258);
  });
}

RANKS_TEST("integer sums wrap around and keep all 64 bits") {
  on_ranks({2}, [](World& world) {
    const Communicator group = world.communicator();
    const Tensor bytes = Tensor::full({100}, world.rank() == 0 ? 200 : 100, DType::uint8);
    CHECK(identical(group.all_reduce(bytes).wait(), Tensor::full({100}, 44, DType::uint8)));
    const int64_t large = (int64_t{1} << 60) + 1;
    CHECK(group.all_reduce(Tensor::full({}, large, DType::int64)).wait().item<int64_t>() ==
          2 * large);
  });
}

RANKS_TEST("a barrier is not done before every member has entered it") {
  on_ranks({2, 3, 4, 6}, [](World& world) {
    const Communicator group = world.communicator();
    const int last = world.size() - 1;
    if (world.rank() == last) {
      for (int peer = 0; peer < last; ++peer) group.receive({}, DType::float32, peer).wait();
      group.barrier().wait();
      return;
    }
    Work barrier = group.barrier();
    for (int i = 0; i < 100; ++i) REQUIRE(!barrier.done());
    group.send(Tensor::full({}, 0), last).wait();
    barrier.wait();
    CHECK(barrier.done());
  });
}

RANKS_TEST("a collective goes on while its rank is outside the library") {
  on_ranks({2, 3, 4, 6}, [](World& world) {
    const Communicator group = world.communicator();
    Tensor x = Tensor::full({100000}, 1);
    Work work = group.all_reduce(x);
    if (world.rank() == world.size() - 1) {
      // A finished collective lets go of its input, and asking for that drives nothing.
      for (int i = 0; i < 60000 && !x.is_writable(); ++i) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      CHECK(x.is_writable());
    }
    CHECK(identical(work.wait(), Tensor::full({100000}, world.size())));
  });
}

RANKS_TEST("polling alone finishes a collective") {
  on_ranks({2, 3, 4, 6}, [](World& world) {
    Work work = world.communicator().all_reduce(Tensor::full({5000}, 1));
    while (!work.done()) {
    }
    CHECK(identical(work.wait(), Tensor::full({5000}, world.size())));
  });
}

RANKS_TEST("the input may change, and the handle may go, while a collective is under way") {
  on_ranks({2, 3, 4, 6}, [](World& world) {
    const Communicator group = world.communicator();
    Tensor x = Tensor::full({5000}, 1);
    (void)group.all_gather(x);
    Work work = group.all_reduce(x);
    std::fill_n(x.mutable_data<float>(), x.numel(), -1);
    CHECK(identical(work.wait(), Tensor::full({5000}, world.size())));
  });
}

RANKS_TEST("collectives of different groups may start in any order") {
  on_ranks({3, 4, 6}, [](World& world) {
    const int rank = world.rank();
    const int next = (rank + 1) % world.size();
    const int previous = (rank + world.size() - 1) % world.size();
    const Tensor x = Tensor::full({5000}, rank);
    Work ahead = world.group({rank, next}).all_reduce(x);
    Work behind = world.group({previous, rank}).all_reduce(x);
    CHECK(identical(ahead.wait(), Tensor::full({5000}, rank + next)));
    CHECK(identical(behind.wait(), Tensor::full({5000}, rank + previous)));
  });
}

RANKS_TEST("collectives on the meta device report their traffic and move nothing") {
  on_ranks({4}, [](World& world) {
    const Traffic traffic;
    const Tensor x = Tensor::empty({int64_t{1} << 40}, DType::uint8, Device::meta);
    CHECK(world.communicator().all_gather(x).wait().shape() == Shape{int64_t{4} << 40});
    CHECK(traffic.bytes == int64_t{3} << 40);
  });
}

RANKS_TEST("bad arguments are refused before anything is sent, and the group stays usable") {
  on_ranks({2}, [](World& world) {
    const Communicator group = world.communicator();
    const Tensor x = iota({4});
    CHECK_ERROR(group.all_reduce(Tensor()), "all_reduce", "undefined");
    CHECK_ERROR(group.all_gather(Tensor()), "all_gather", "undefined");
    CHECK_ERROR(group.scatter(Tensor(), 0), "scatter", "undefined");
    CHECK_ERROR(group.all_reduce(x.to(DType::int32), ReduceOp::avg), "avg", "int32");
    CHECK_ERROR(group.reduce(x, 2), "reduce", "no member 2");
    CHECK_ERROR(group.broadcast(x, -1), "broadcast", "no member -1");
    CHECK_ERROR(group.all_gather(iota({})), "all_gather", "no dims");
    CHECK_ERROR(group.all_gather(x, {3, 3}), "passes 4 rows", "[3, 3]");
    CHECK_ERROR(group.gather(x, 0, {4}), "gather", "2 counts");
    CHECK_ERROR(group.reduce_scatter(x, ReduceOp::sum, {5, -1}), "[5, -1]");
    CHECK_ERROR(group.reduce_scatter(x, ReduceOp::sum, {1, 2}), "do not add up", "4");
    CHECK_ERROR(group.all_to_all(x, {2, 2}), "both lists");
    CHECK_ERROR(group.all_to_all(x, {2, 2}, {1, 1}), "sends itself 2 rows");
    CHECK_ERROR(group.permute(x, {1, 1}), "permute", "twice");
    CHECK_ERROR(group.permute(x, {0}), "1 destinations for 2");
    CHECK_ERROR(group.send(x, group.rank()), "send", "itself");
    CHECK_ERROR(group.receive({4}, DType::float32, 2), "receive", "no member 2");
    CHECK_ERROR(world.group({0, 1, 2}), "rank 2", "does not exist");
    CHECK_ERROR(world.group({1 - world.rank()}), "only members");
    CHECK_ERROR(world.group({}), "empty");
    CHECK(group.all_reduce(Tensor::full({}, 1)).wait().item<int>() == 2);
  });
}

RANKS_TEST("a flood of messages arrives in order, and unread ones do not hold up later ones") {
  on_ranks({2, 3}, [](World& world) {
    if (world.rank() > 1) return;
    const Communicator flooded = world.group({0, 1});
    // More of each kind than a host's shared memory holds.
    const auto shape = [](int i) { return Shape{i % 2 == 0 ? 5 : 60000}; };
    std::vector<Work> sends;
    for (int i = 0; world.rank() == 0 && i < 200; ++i) {
      sends.push_back(flooded.send(Tensor::full(shape(i), i), 1));
    }
    const Tensor sum = world.group({1, 0}).all_reduce(Tensor::full({300000}, 1)).wait();
    CHECK(identical(sum, Tensor::full({300000}, 2)));
    for (int i = 0; world.rank() == 1 && i < 200; ++i) {
      const Tensor got = flooded.receive(shape(i), DType::float32, 0).wait();
      CHECK(identical(got, Tensor::full(shape(i), i)));
    }
    for (Work& send : sends) send.wait();
  });
}

}  // namespace
}  // namespace tessera::testing
