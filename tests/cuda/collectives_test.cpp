// Collectives on cuda give the bits that they give on the CPU: staged in the simulator and where
// ranks share a GPU, and else over NCCL. Only NCCL's own sums round otherwise.

#include <cmath>
#include <numeric>

#include "tessera/collectives/detail/job_settings.h"
#include "tessera/tessera.h"

#include "tests/cuda/support.h"

namespace tessera::testing {
namespace {

Communicator::Rows uneven_rows(int size) {
  Communicator::Rows rows(size);
  for (int member = 0; member < size; ++member) rows[member] = member == 1 ? 0 : 2 + member;
  return rows;
}

int64_t total(const Communicator::Rows& rows) {
  return std::accumulate(rows.begin(), rows.end(), int64_t{0});
}

bool reduces_alike(int members, ReduceOp op, const OnDevice& compute) {
  const Tensor found = compute(Device::cuda);
  const Tensor wanted = compute(Device::cpu);
  if (!found.defined() || !wanted.defined()) return found.defined() == wanted.defined();
  const bool in_any_order = find_launcher() && detail::JobSettings().nccl.sums_in_any_order &&
                            members > 2 && (op == ReduceOp::sum || op == ReduceOp::avg);
  // Each hop rounds a sum of up to twice the members.
  return in_any_order ? deviation(found, wanted) <= members * tolerance(wanted.dtype())
                      : identical(found.to(Device::cpu), wanted);
}

RANKS_TEST("reductions on cuda have the CPU's results for every dtype and op") {
  on_ranks({1, 2, 3, 4}, [](World& world) {
    const Communicator all = world.communicator();
    const Communicator::Rows rows = uneven_rows(all.size());
    for (const DType dtype : kAllDTypes) {
      for (const ReduceOp op :
           {ReduceOp::sum, ReduceOp::avg, ReduceOp::prod, ReduceOp::max, ReduceOp::min}) {
        if (op == ReduceOp::avg && !is_floating(dtype)) continue;
        INFO(to_string(op), " of ", to_string(dtype));
        const auto own = [&](const Shape& shape, Device on) {
          return noise(shape, dtype, world.rank()).to(on);
        };
        CHECK(reduces_alike(all.size(), op, [&](Device on) {
          return all.all_reduce(own({50, 3}, on).transpose(0, 1), op).wait();
        }));
        CHECK(gpu_gives_same_bits(
            [&](Device on) { return all.reduce(own({77}, on), all.size() - 1, op).wait(); }));
        CHECK(reduces_alike(all.size(), op, [&](Device on) {
          return all.reduce_scatter(own({12, 9}, on), op).wait();
        }));
        CHECK(reduces_alike(all.size(), op, [&](Device on) {
          return all.reduce_scatter(own({total(rows), 5}, on), op, rows).wait();
        }));
      }
    }
  });
}

RANKS_TEST("large reductions on cuda are shared out, evenly or not") {
  on_ranks({2, 3}, [](World& world) {
    for (const int64_t count : {96 * 1024, 96 * 1024 + 5}) {
      const Tensor x = noise({count}, DType::float64, world.rank());
      CHECK(reduces_alike(world.size(), ReduceOp::avg, [&](Device on) {
        return world.communicator().all_reduce(x.to(on), ReduceOp::avg).wait();
      }));
    }
  });
}

RANKS_TEST(
    "an average of halves on cuda does not overflow, and very uneven shares are not padded") {
  on_ranks({2, 3}, [](World& world) {
    const Communicator all = world.communicator();
    const Tensor large = Tensor::full({3}, 60000, DType::float16, Device::cuda);
    CHECK(identical(all.all_reduce(large, ReduceOp::avg).wait(), large));
    Communicator::Rows rows(all.size(), 1);
    rows[1] = 150000;
    const auto own = [&](int64_t count, Device on) {
      return noise({count}, DType::int64, all.rank()).to(on);
    };
    CHECK(gpu_gives_same_bits(
        [&](Device on) { return all.all_gather(own(rows[all.rank()], on), rows).wait(); }));
    CHECK(gpu_gives_same_bits([&](Device on) {
      return all.reduce_scatter(own(total(rows), on), ReduceOp::sum, rows).wait();
    }));
  });
}

RANKS_TEST("NaN on any rank wins a maximum on cuda") {
  on_ranks({2, 3}, [](World& world) {
    std::vector<float> values(world.size(), 1);
    values[world.rank()] = NAN;
    for (const ReduceOp op : {ReduceOp::max, ReduceOp::min}) {
      const Tensor x = Tensor::from(values).to(Device::cuda);
      for (const double value : world.communicator().all_reduce(x, op).wait().to_vector<double>())
        CHECK(std::isnan(value));
    }
  });
}

RANKS_TEST("collectives on cuda move even, uneven and empty pieces") {
  on_ranks({1, 2, 3, 4}, [](World& world) {
    const Communicator all = world.communicator();
    const int rank = all.rank();
    const int size = all.size();
    const Communicator::Rows rows = uneven_rows(size);
    std::vector<int> next(size);
    for (int member = 0; member < size; ++member) next[member] = (member + 1) % size;
    for (const int64_t width : {0, 3}) {
      const auto own = [&](int64_t count, Device on) {
        return noise({width, count}, DType::bfloat16, rank).to(on).transpose(0, 1);
      };
      CHECK(reduces_alike(size, ReduceOp::sum,
                          [&](Device on) { return all.all_reduce(own(4, on)).wait(); }));
      CHECK(gpu_gives_same_bits(
          [&](Device on) { return all.broadcast(own(4, on), size - 1).wait(); }));
      CHECK(gpu_gives_same_bits([&](Device on) { return all.all_gather(own(4, on)).wait(); }));
      CHECK(gpu_gives_same_bits(
          [&](Device on) { return all.all_gather(own(rows[rank], on), rows).wait(); }));
      CHECK(gpu_gives_same_bits(
          [&](Device on) { return all.gather(own(rows[rank], on), 0, rows).wait(); }));
      CHECK(gpu_gives_same_bits(
          [&](Device on) { return all.scatter(own(total(rows), on), size - 1, rows).wait(); }));
      CHECK(gpu_gives_same_bits([&](Device on) { return all.all_to_all(own(5, on)).wait(); }));
      CHECK(gpu_gives_same_bits([&](Device on) {
        return all.permute(own(rows[rank], on), next, {rows[(rank + size - 1) % size], width})
            .wait();
      }));
    }
  });
}

RANKS_TEST("ranks that all send on cuda before they receive do not wait forever") {
  on_ranks({2, 3, 4}, [](World& world) {
    const Communicator all = world.communicator();
    const int before = (all.rank() + all.size() - 1) % all.size();
    const auto of = [](int rank, int64_t count) { return noise({count}, DType::float32, rank); };
    std::vector<Work> sends;
    for (const int64_t count : {50000, 0, 3}) {
      sends.push_back(
          all.send(of(all.rank(), count).to(Device::cuda), (all.rank() + 1) % all.size()));
    }
    std::vector<Work> receives;
    for (const int64_t count : {50000, 0, 3})
      receives.push_back(all.receive({count}, DType::float32, before, Device::cuda));
    while (!receives[2].done()) {
    }
    for (Work& work : receives) {
      const Tensor arrived = work.wait().to(Device::cpu);
      CHECK(identical(arrived, of(before, arrived.numel())));
    }
    for (Work& work : sends) work.wait();
  });
}

RANKS_TEST("a collective on cuda keeps its buffers while the rank reuses all that it can") {
  on_ranks({2, 4}, [](World& world) {
    const Communicator all = world.communicator();
    const auto term = [&](int value) {
      return Tensor::full({500}, value, DType::float32, Device::cuda);
    };
    Work first = all.all_reduce(term(1));
    // Nobody waits for this one on rank 0, but the others need its data.
    std::optional<Work> second = all.all_gather(term(2));
    if (all.rank() == 0) second.reset();
    std::vector<Tensor> others;
    while (others.size() < 12) others.push_back(term(100));
    CHECK_EQ(others.back().to_vector<double>()[0], 100);
    if (second)
      CHECK(
          identical(second->wait().to(Device::cpu), Tensor::full({int64_t{500} * all.size()}, 2)));
    CHECK(identical(first.wait().to(Device::cpu), Tensor::full({500}, all.size())));
  });
}

RANKS_TEST("redistributions on cuda give the CPU's shards") {
  on_ranks({4}, [](World& world) {
    const std::vector<Placements> layouts = {
        {Replicate(), Replicate()}, {Shard(0), Shard(1)},
        {Shard(1), Shard(1)},       {Shard(2, Split::zigzag()), Replicate()},
        {Partial(), Shard(2)},      {Shard(1), Partial()},
        {Partial(), Partial()}};
    for (const Shape& shape : {Shape{4, 8, 8}, Shape{3, 1, 7}}) {
      for (const Placements& from : layouts) {
        for (const Placements& to : layouts) {
          CHECK(gpu_gives_same_bits([&](Device on) {
            const DeviceMesh mesh(world, {2, 2}, {.device = on});
            const DTensor x = distribute_tensor(noise(shape), mesh, {Replicate(), Replicate()},
                                                {.from_own_copy = true});
            return x.redistribute(from).redistribute(to).local();
          }));
        }
      }
    }
    CHECK(gpu_gives_same_bits([&](Device on) {
      const DeviceMesh first(world, {2}, {.ranks = {3, 0}, .device = on});
      const DeviceMesh second(world, {3}, {.ranks = {1, 2, 3}, .device = on});
      const DTensor x =
          distribute_tensor(noise({5, 7}), first, {Shard(0)}, {.from_own_copy = true});
      const DTensor moved = x.redistribute(second, {Shard(1)});
      return second.is_member() ? moved.local() : Tensor();
    }));
  });
}

}  // namespace
}  // namespace tessera::testing
