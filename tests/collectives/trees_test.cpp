// Groups that are large, or span hosts, and so take several levels.

#include <cmath>
#include <numeric>

#include "tessera/collectives/local_tensor/launch_simulation.h"
#include "tessera/tessera.h"

#include "tests/support/dice.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using detail::count_messages;
using detail::MessageCounts;
using Rows = Communicator::Rows;

bool runs_briefly() { return std::getenv("TESSERA_TEST_BRIEF") != nullptr; }

/// The length of the cycle in which test data repeats. It divides no share or part.
constexpr int kCycle = 61;

Tensor cycling(int64_t count, DType dtype, const std::function<double(int)>& value) {
  std::vector<double> cycle(kCycle);
  for (int i = 0; i < kCycle; ++i) cycle[i] = value(i);
  const int64_t cycles = count / kCycle + 1;
  const Tensor all = Tensor::from(cycle).to(dtype).expand({cycles, kCycle}).contiguous();
  return all.reshape({cycles * kCycle}).narrow(0, 0, count);
}

/// Every dtype holds these terms, and float32 their sums, but bfloat16 would round the subtotals.
double term_at(int member, int i) { return (member * 37 + i * 11) % 251; }

double total_at(ReduceOp op, DType dtype, int size, int i) {
  double total = term_at(0, i);
  for (int member = 1; member < size; ++member) {
    total = op == ReduceOp::max ? std::max(total, term_at(member, i)) : total + term_at(member, i);
  }
  if (op != ReduceOp::avg) return dtype == DType::uint8 ? std::fmod(total, 256) : total;
  return dtype == DType::float64 ? total / size
                                 : static_cast<float>(total) / static_cast<float>(size);
}

void check_drawn_collectives(const Communicator& group, Dice& dice, int64_t count) {
  const int size = group.size();
  const auto dtype =
      dice.pick<DType>({DType::uint8, DType::bfloat16, DType::float32, DType::float64});
  const auto op = dice.pick<ReduceOp>(
      {ReduceOp::sum, ReduceOp::max, is_floating(dtype) ? ReduceOp::avg : ReduceOp::sum});
  const int root = dice.below(size);
  const bool is_root = group.rank() == root;
  Rows rows = dice.divide(count, size);
  if (size > 1) rows[0] += std::exchange(rows[1 + dice.below(size - 1)], 0);
  INFO(count, " of ", to_string(dtype), ", ", to_string(op), ", root ", root);

  const int64_t first = std::accumulate(rows.begin(), rows.begin() + group.rank(), int64_t{0});
  const Tensor x = cycling(count, dtype, [&](int i) { return term_at(group.rank(), i); });
  const Tensor total = cycling(count, dtype, [&](int i) { return total_at(op, dtype, size, i); });
  const Tensor share = total.narrow(0, first, rows[group.rank()]);
  const Tensor nothing;
  std::vector<std::pair<Work, Tensor>> started = {
      {group.all_reduce(x, op), total},
      {group.reduce(x, root, op), is_root ? total : nothing},
      {group.reduce_scatter(x, op, rows), share},
      {group.broadcast(is_root ? total : x, root), total},
      {group.all_gather(share, rows), total},
      {group.gather(share, root, rows), is_root ? total : nothing},
      {group.scatter(is_root ? total : x, root, rows), share}};
  for (size_t i = 0; i < started.size(); ++i) {
    INFO("collective ", i);
    const Tensor got = started[i].first.wait();
    const Tensor& wanted = started[i].second;
    CHECK((wanted.defined() ? identical(got, wanted) : !got.defined()));
  }
}

/// Values of many magnitudes, whose sum depends on the order of the terms.
Tensor order_dependent(int member, int64_t count, DType dtype) {
  return cycling(count, dtype,
                 [&](int i) { return std::sin(i * 7 + member) * std::pow(4, (i + member) % 6); });
}

TEST_CASE("collectives of any size are right on any hosts, in any order of members") {
  for (int seed = 0; seed < seed_count(runs_briefly() ? 3 : 24); ++seed) {
    Dice dice(seed);
    const int ranks = 2 + dice.below(seed % 4 == 3 ? 80 : 20);
    const int per_host = dice.pick<int>({0, 1, 2, 3, 5, 11});
    std::vector<int> members = dice.permutation(ranks);
    members.resize(ranks - dice.below(ranks / 2));
    const auto program = [&](World& world) {
      if (std::ranges::count(members, world.rank()) == 0) return;
      INFO("seed ", seed, ", rank ", world.rank());
      Dice same(seed);
      for (const int64_t most : {3, 900, 40000, ranks <= 22 ? 250000 : 0}) {
        check_drawn_collectives(world.group(members), same,
                                most - same.below(most / 2 + 2) % (most + 1));
      }
    };
    simulate(ranks, program, {Schedule::seeded, static_cast<uint64_t>(seed), per_host});
  }
}

RANKS_TEST("collectives of any size are right on the job's own hosts") {
  on_ranks({4, 5, 9}, [](World& world) {
    Dice dice(world.size());
    for (const int64_t count : {0, 7, 5003, 70001, runs_briefly() ? 1 : 1000003}) {
      for (int i = 0; i < 2; ++i) check_drawn_collectives(world.communicator(), dice, count);
    }
  });
}

TEST_CASE("shards that are not dense are reduced and gathered across hosts") {
  for (const int per_host : {2, 4}) {
    const auto program = [](World& world) {
      const DeviceMesh mesh(world, {6}, {.ranks = {4, 0, 3, 1, 5, 2}});
      for (const int64_t rows : {31, 301}) {
        const Tensor whole = iota({rows, 257});
        const DTensor terms = distribute_tensor(whole, mesh, {Partial()});
        const DTensor columns = terms.redistribute({Shard(1, Split::zigzag())});
        CHECK(identical(columns.full_tensor().local(), whole));
      }
    };
    simulate(6, program, {.schedule = Schedule::parallel, .ranks_per_host = per_host});
  }
}

TEST_CASE("on one topology a sum has the same bits whatever its size, algorithm and schedule") {
  const auto program = [](World& world) {
    const Communicator group = world.communicator();
    Tensor small;
    for (const DType dtype : {DType::float16, DType::float32}) {
      const Tensor x = order_dependent(world.rank(), 90000, dtype);
      const Tensor sum = group.all_reduce(x).wait();
      small = group.all_reduce(x.narrow(0, 0, 100)).wait();
      CHECK(identical(small, sum.narrow(0, 0, 100)));
      CHECK(identical(sum, group.all_gather(group.reduce_scatter(x).wait()).wait()));
      const Tensor reduced = group.reduce(x, 7).wait();
      if (world.rank() == 7) CHECK(identical(reduced, sum));
    }
    return small;
  };
  for (const int per_host : {0, 4}) {
    CHECK(identical(simulate(15, program, {.ranks_per_host = per_host}).reconcile(),
                    simulate(15, program, {Schedule::parallel, 0, per_host}).reconcile()));
  }
}

TEST_CASE("max and min keep a NaN through every level") {
  const auto program = [](World& world) {
    for (const int64_t count : {int64_t{kCycle}, int64_t{50000}}) {
      const Tensor x =
          cycling(count, DType::bfloat16, [&](int i) { return i == world.rank() ? NAN : 1; });
      const Tensor kept = cycling(count, DType::bfloat16, [](int i) { return i < 13 ? NAN : 1; });
      for (const ReduceOp op : {ReduceOp::max, ReduceOp::min}) {
        CHECK(identical(world.communicator().all_reduce(x, op).wait(), kept));
      }
    }
  };
  simulate(13, program, {.ranks_per_host = 2});
}

TEST_CASE("a small all-reduce or a barrier on 1,024 ranks costs no rank more than 40 messages") {
  const int ranks = runs_briefly() ? 64 : 1024;
  const auto all_reduce = [&](World& world) {
    const Tensor sum = world.communicator().all_reduce(Tensor::full({1024}, world.rank())).wait();
    CHECK(identical(sum, Tensor::full({1024}, ranks * (ranks - 1) / 2)));
  };
  const auto barrier = [](World& world) { world.communicator().barrier().wait(); };
  for (const int per_host : {0, 1, 8, 12}) {
    for (const auto& program : std::vector<std::function<void(World&)>>{all_reduce, barrier}) {
      int64_t most = 0;
      for (const MessageCounts& own :
           count_messages(ranks, program, {.ranks_per_host = per_host})) {
        most = std::max(most, own.sent + own.received);
      }
      INFO(per_host, " a host");
      CHECK(most <= 40);
    }
  }
}

TEST_CASE("the other small collectives cost a rank far fewer messages than it has peers") {
  const int ranks = runs_briefly() ? 64 : 256;
  const Tensor one = Tensor::full({1}, 1);
  const Tensor all = Tensor::full({ranks}, 1);
  const std::vector<std::function<Work(const Communicator&)>> collectives = {
      [&](const Communicator& group) { return group.broadcast(all, 9); },
      [&](const Communicator& group) { return group.reduce(all, 9); },
      [&](const Communicator& group) { return group.reduce_scatter(all); },
      [&](const Communicator& group) { return group.all_gather(one); },
      [&](const Communicator& group) { return group.gather(one, 9); },
      [&](const Communicator& group) { return group.scatter(all, 9); }};
  for (const auto& start : collectives) {
    const auto program = [&](World& world) { start(world.communicator()).wait(); };
    for (const MessageCounts& own : count_messages(ranks, program, {.ranks_per_host = 8})) {
      REQUIRE(own.sent + own.received <= 40);
    }
  }
}

TEST_CASE("an all-reduce crosses once to each of two hosts, also unequal ones") {
  constexpr int64_t kCount = 120000;
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    const auto program = [&](World& world) {
      world.communicator().all_reduce(Tensor::zeros({kCount}, dtype)).wait();
    };
    for (const int per_host : {4, 5, 7}) {
      std::array<int64_t, 2> arrived = {};
      int rank = 0;
      for (const MessageCounts& own : count_messages(8, program, {.ranks_per_host = per_host})) {
        arrived[rank++ / per_host] += own.bytes_from_other_hosts;
      }
      // Subtotals are float32 for both.
      CHECK(arrived[0] == 4 * kCount);
      CHECK(arrived[1] == 4 * kCount);
    }
  }
}

TEST_CASE("the estimate on CPUs charges the bytes that really arrive over each link") {
  Hardware hardware = load_hardware("cpu");
  hardware.ranks_per_host = 4;
  hardware.efficiency = 1;
  hardware.within_host = {0, 1e6};
  hardware.between_hosts = {0, 1e3};
  const Tensor x = Tensor::zeros({1 << 18}, DType::bfloat16);
  const std::vector<std::function<Work(const Communicator&)>> collectives = {
      [&](const Communicator& group) { return group.all_reduce(x); },
      [&](const Communicator& group) { return group.all_reduce(x, ReduceOp::max); },
      [&](const Communicator& group) { return group.reduce_scatter(x); },
      [&](const Communicator& group) { return group.all_gather(x.narrow(0, 0, 1 << 13)); }};
  for (const int ranks : {2, 4, 8, 16}) {
    for (const auto& start : collectives) {
      const auto program = [&](World& world) { start(world.communicator()).wait(); };
      const MessageCounts real = count_messages(ranks, program, {.ranks_per_host = 4})[0];
      const auto far = static_cast<double>(real.bytes_from_other_hosts);
      CHECK(dry_run(ranks, program, {.hardware = hardware}).total.communication_seconds ==
            doctest::Approx(far / 1e3 + (static_cast<double>(real.received_bytes) - far) / 1e6));
    }
  }
}

TEST_CASE("a member that chooses another algorithm, or none, is named wherever it stands") {
  for (const int culprit : {0, 5, 16}) {
    const std::string name = "rank " + std::to_string(culprit);
    const auto differs = [&](int64_t own, int64_t usual, bool gathers) {
      const auto program = [&](World& world) {
        const Tensor x = Tensor::zeros({world.rank() == culprit ? own : usual});
        const Communicator group = world.communicator();
        if (x.numel() != 1) (gathers ? group.all_gather(x) : group.all_reduce(x)).wait();
      };
      simulate(17, program, {Schedule::seeded, static_cast<uint64_t>(own), 3});
    };
    CHECK_ERROR(differs(7, 50000, false), "disagree", name + " is at all_reduce(float32[7]");
    CHECK_ERROR(differs(50000, 7, false), "disagree", name + " is at all_reduce(float32[50000]");
    CHECK_ERROR(differs(2, 9000, true), "disagree", name + " is at all_gather(float32[34]");
    CHECK_ERROR(differs(1, 7, false), name + " never arrived at all_reduce");
  }
}

}  // namespace
}  // namespace tessera::testing
