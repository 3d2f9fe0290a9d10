// Groups that span hosts with several members each.

#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/messages/schedule.h"
#include "tessera/tessera.h"

#include "tests/support/testing.h"

using namespace tessera;
using namespace tessera::testing;

namespace {

/// (rank + 1) * (0, 1, ..., 6, 0, 1, ...)
Tensor pattern(int64_t count, double factor, DType dtype) {
  std::vector<double> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = factor * static_cast<double>(i % 7);
  return Tensor::from(values).to(dtype);
}

void check_large_collectives(const Communicator& group) {
  constexpr int64_t kCount = 300007;
  const int size = group.size();
  Communicator::Rows rows(size, 11);
  rows[1] = 0;
  rows[size - 1] = kCount - 11 * (size - 2);
  const int64_t first = 11 * std::max(group.rank() - 1, std::min(group.rank(), 1));
  for (const DType dtype : {DType::uint8, DType::bfloat16, DType::float32, DType::int64}) {
    const Tensor x = pattern(kCount, group.rank() + 1, dtype);
    const Tensor sum = pattern(kCount, size * (size + 1) / 2.0, dtype);
    CHECK(identical(group.all_reduce(x).wait(), sum));
    CHECK(identical(group.all_reduce(x, ReduceOp::max).wait(), pattern(kCount, size, dtype)));
    const Tensor share = group.reduce_scatter(x, ReduceOp::sum, rows).wait();
    CHECK(identical(share, sum.narrow(0, first, rows[group.rank()])));
    CHECK(identical(group.all_gather(share, rows).wait(), sum));
  }
  const Tensor mean =
      group.all_reduce(pattern(kCount, group.rank() + 1, DType::float64), ReduceOp::avg).wait();
  CHECK(distance(mean, pattern(kCount, (size + 1) / 2.0, DType::float64)) < 1e-12);
}

}  // namespace

TEST_CASE("large collectives are right on any grid of hosts, in any order of members") {
  for (const int per_host : {2, 3, 4}) {
    const auto program = [](World& world) {
      check_large_collectives(world.group({4, 0, 3, 1, 5, 2}));
      const DeviceMesh mesh(world, {6});
      const Tensor whole = iota({301, 257});
      const DTensor terms = distribute_tensor(whole, mesh, {Partial()});
      const DTensor columns = terms.redistribute({Shard(1, Split::zigzag())});
      CHECK(identical(columns.full_tensor().local(), whole));
    };
    simulate(6, program, {.schedule = Schedule::parallel, .ranks_per_host = per_host});
  }
}

RANKS_TEST("large collectives are right on the job's own hosts") {
  on_ranks({4}, [](World& world) { check_large_collectives(world.communicator()); });
}

TEST_CASE("an all-reduce sends each host's data across once in each direction") {
  const Tensor x = Tensor::empty({1 << 20});
  const detail::Ticket ticket{.ranks = std::make_shared<const std::vector<int>>(8),
                              .rank = 1,
                              .hosts = std::make_shared<const detail::HostGrid>(
                                  detail::HostGrid{{0, 1, 2, 3}, {4, 5, 6, 7}})};
  detail::Collective all_reduce{
      .description = {detail::CollectiveKind::all_reduce, x.dtype(), x.shape()},
      .input = x,
      .result = Tensor::empty(x.shape())};
  int64_t across = 0;
  for (const detail::Phase& phase : detail::schedule(std::move(all_reduce), ticket)) {
    for (const detail::Piece& piece : phase.sends)
      across += piece.peer >= 4 ? piece.region.numel() : 0;
  }
  CHECK(across == 2 * x.numel() / 8);
}
