// Gradients through redistribution and through the ranks' own values.

#include "tessera/autograd/backward.h"
#include "tessera/dtensor/local_values.h"
#include "tessera/ops/ops.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using Values = std::vector<double>;
using Tensors = std::vector<DTensor>;

/// [1, 2, 3]
DTensor leaf(const DeviceMesh& mesh, const Placements& placements) {
  return arange(1.0, 4.0, 1.0, mesh, placements).requires_grad();
}

Values grad_of(const DTensor& x) { return x.grad().to_vector<double>(); }

RANKS_TEST("gradients pass through every redistribution, and end laid out like the leaf") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2});
    const auto layouts = {"R,R", "S0,S0", "Z0,P(sum)", "P(avg),R", "P(max),S0"};
    for (const char* from : layouts) {
      for (const char* to : layouts) {
        INFO(std::string(from), " to ", std::string(to));
        const DTensor x = leaf(mesh, parse_placements(from));
        backward(sum(square(x.redistribute(parse_placements(to)))));
        backward(sum(x.redistribute(parse_placements(to))));
        CHECK(x.grad().placements() == x.placements());
        CHECK_EQ(grad_of(x), Values{3, 5, 7});
      }
    }
  });
}

RANKS_TEST("gradients return from a mesh of other ranks, as between pipeline stages") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh first(world, {2}, {.ranks = {0, 1}});
    for (const std::vector<int>& ranks : {std::vector{3, 2}, {1, 2}}) {
      const DeviceMesh second(world, {2}, {.ranks = ranks});
      const DTensor x = leaf(first, {Shard(0)});
      const DTensor w = leaf(second, {Replicate()});
      backward(sum((x * x).redistribute(second, {Shard(0)}) * w));
      if (first.is_member()) CHECK_EQ(grad_of(x), Values{2, 8, 18});
      if (second.is_member()) CHECK_EQ(grad_of(w), Values{1, 4, 9});
    }
  });
}

RANKS_TEST("the gradient of a shard that to_local gave needs no placements") {
  on_ranks({2, 4}, [](World& world) {
    const DTensor x = leaf(DeviceMesh(world, {-1}), {Shard(0)});
    backward(sum(square(x.to_local())));
    CHECK_EQ(grad_of(x), Values{2, 4, 6});
  });
}

RANKS_TEST("the gradient of a local replica is one rank's, or the sum of all, as the caller says") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3});
    const DTensor same = leaf(mesh, {Shard(0)});
    backward(sum(square(same.full_tensor({Replicate()}))));
    CHECK_EQ(grad_of(same), Values{2, 4, 6});
    const DTensor own = leaf(mesh, {Replicate()});
    backward(sum(square(own.to_local({Partial()})) * (world.rank() + 1)));
    CHECK_EQ(grad_of(own), Values{12, 24, 36});
  });
}

RANKS_TEST("backward refuses to guess what the gradients of local replicas mean") {
  on_ranks({2}, [](World& world) {
    const DTensor x = leaf(DeviceMesh(world, {2}), {Replicate()});
    CHECK_ERROR(backward(sum(x.to_local())), "to_local", "ambiguous", "grad_placements");
    CHECK_ERROR(backward(sum(x.full_tensor())), "full_tensor", "ambiguous");
    CHECK_ERROR(x.to_local({Shard(0)}), "to_local", "(Shard(0))", "(Replicate)");
    const Tensors y = local_map([](const Tensors& in) { return in; }, {x}, {{{Replicate()}}});
    CHECK_ERROR(backward(sum(y[0])), "ambiguous");
  });
}

RANKS_TEST("each piece of from_local gets the derivative by it") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const auto gradient = [&](const Placement& placement) {
      const DTensor piece = leaf(mesh.local(), {});
      backward(sum(square(from_local(piece, mesh, {placement}))));
      return grad_of(piece);
    };
    CHECK_EQ(gradient(Shard(0)), Values{2, 4, 6});
    CHECK_EQ(gradient(Replicate()), Values{2, 4, 6});
    CHECK_EQ(gradient(Partial()), Values{4, 8, 12});
    CHECK_EQ(gradient(Partial(ReduceOp::avg)), Values{1, 2, 3});
    CHECK_ERROR(gradient(Partial(ReduceOp::max)), "from_local", "Partial(max)");
  });
}

RANKS_TEST("gradients flow through local_map where the ranks take different branches") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3});
    const DTensor x = leaf(mesh, {Replicate()});
    const DTensor a = leaf(mesh, {Replicate()});
    const DTensor b = leaf(mesh, {Shard(0)});
    const auto by_rank = [&](const Tensors& in) -> Tensors {
      if (world.rank() == 0) return {in[0] * sum(in[1]) * sum(in[2])};
      if (world.rank() == 1) return {square(in[0]) * sum(sin(in[2] * 0) + in[2])};
      return {ones_like(in[0])};
    };
    const Tensors y = local_map(by_rank, {x, a * 1, b},
                                {.results = {{Shard(0)}},
                                 .inputs = {{Shard(0)}, {}, {Replicate()}},
                                 .input_grads = {{}, {Partial()}, {Partial()}}});
    CHECK_EQ(y[0].to_vector<double>(), Values{36, 24, 1});
    backward(sum(y[0]));
    CHECK_EQ(grad_of(x), Values{36, 24, 0});
    CHECK_EQ(grad_of(a), Values{6, 6, 6});
    CHECK_EQ(grad_of(b), Values{10, 10, 10});
  });
}

}  // namespace
}  // namespace tessera::testing
