#include "tests/moe/support.h"

namespace tessera::testing {
namespace {

const std::vector<int64_t> kOwnRows = {3, 0, 4};

/// Of `y`, and of the size of its gradient.
std::vector<Tensor> both_orders(const std::function<DTensor()>& y, const DTensor& x) {
  std::vector<Tensor> all = with_gradients(y(), {x});
  const DTensor first = grad(sum(sin(y())), {x}, {.create_graph = true})[0];
  all.push_back(with_gradients(first * first, {x})[1]);
  return all;
}

RANKS_TEST("collectives on local values have the gradients of the global ops that they amount to") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3});
    const Communicator group = mesh.communicator();
    const DTensor x = seeded_leaf({7, 2}, 1, mesh, {Shard(0, Split::sizes(kOwnRows))});
    const auto check = [&](const std::function<DTensor(const DTensor&)>& local,
                           const std::function<DTensor()>& global) {
      const auto mapped = [&] {
        return local_map([&](const Tensors& in) { return Tensors{local(in[0])}; }, {x},
                         {.results = {{Shard(0)}}})[0];
      };
      check_close(both_orders(mapped, x), both_orders(global, x));
    };
    using namespace differentiable;
    check([&](const DTensor& own) { return all_gather(own, group, kOwnRows); },
          [&] {
            return cat({x, x, x});
          });
    check([&](const DTensor& own) { return all_reduce(sum(own * own, 0), group); },
          [&] { return repeat(sum(x * x, 0), {3}); });
    check([&](const DTensor& own) { return reduce_scatter(sum(own * own, 0), group); },
          [&] { return sum(x * x, 0); });
    // Rank 0 sends its rows to the ranks 0, 2 and 2, and rank 2 all of its own to rank 0.
    const Communicator::Rows sent =
        std::vector<Communicator::Rows>{{1, 0, 2}, {0, 0, 0}, {4, 0, 0}}[world.rank()];
    const auto order = [&] {
      return cat({narrow(x, 0, 0, 1), narrow(x, 0, 3, 4), narrow(x, 0, 1, 2)});
    };
    check(
        [&](const DTensor& own) {
          return all_to_all(own, group, sent, exchange_counts(group, sent));
        },
        order);
    const auto total = [&](const Placement& placement) {
      return local_map(
          [&](const Tensors& in) { return Tensors{all_reduce(sum(in[0] * in[0], 0), group)}; }, {x},
          {.results = {{placement}}})[0];
    };
    check_close(both_orders([&] { return total(Partial(ReduceOp::avg)); }, x),
                both_orders([&] { return sum(x * x, 0); }, x));
    CHECK_ERROR(total(Replicate()), "local_map", "Partial(ReduceOp::avg)");
    // The rank that gets no rows saves nothing, and must still repeat the exchange.
    const auto exchange = [&](const Tensors& in) {
      const DTensor got = all_to_all(in[0], group, sent, exchange_counts(group, sent));
      return Tensors{got.size(0) > 0 ? tanh(got) : zeros_like(got)};
    };
    const auto mapped = [&](const Tensors& in) {
      return local_map(exchange, in, {.results = {{Shard(0)}}})[0];
    };
    check_close(with_gradients(recompute(mapped, {x}), {x}), with_gradients(tanh(order()), {x}));
    // The idle rank passes a constant, and drops the result.
    check(
        [&](const DTensor& own) {
          const bool is_idle = own.size(0) == 0;
          const DTensor got =
              all_to_all(is_idle ? own.detach() : own, group, sent, exchange_counts(group, sent));
          return is_idle ? own.detach() : got;
        },
        order);
  });
}

TEST_CASE("collectives on local values refuse a tensor on a mesh, and missing counts") {
  simulate(2, [](World& world) {
    const DTensor x = ones({2}, DeviceMesh(world, {2}));
    CHECK_ERROR(differentiable::all_reduce(x, world.communicator()), "all_reduce", "to_local");
    CHECK_ERROR(differentiable::all_to_all(x.to_local(), world.communicator(), {2}, {1, 1}),
                "2 members");
  });
}

}  // namespace
}  // namespace tessera::testing
