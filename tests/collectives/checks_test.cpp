#include <cmath>

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

TEST_CASE("the finite check names the rank that holds the value, in every way of passing one") {
  using Call = std::function<Work(const Communicator&, const Tensor&)>;
  const Call calls[] = {
      [](const Communicator& group, const Tensor& x) { return group.all_reduce(x); },
      [](const Communicator& group, const Tensor& x) { return group.reduce(x, 0); },
      [](const Communicator& group, const Tensor& x) { return group.reduce_scatter(x); },
      [](const Communicator& group, const Tensor& x) { return group.broadcast(x, 1); },
      [](const Communicator& group, const Tensor& x) { return group.all_gather(x); },
      [](const Communicator& group, const Tensor& x) { return group.scatter(x, 1); },
      [](const Communicator& group, const Tensor& x) { return group.all_to_all(x); },
      [](const Communicator& group, const Tensor& x) {
        return group.permute(x, {1, 2, 0});
      }};
  for (const Call& call : calls) {
    for (const DType dtype : {DType::bfloat16, DType::float64, DType::complex64}) {
      const auto program = [&](World& world) {
        const CheckMode checks({.finite = true});
        std::vector<float> values(70000, 1);
        if (world.rank() == 1) values.back() = dtype == DType::float64 ? NAN : -INFINITY;
        call(world.communicator(), Tensor::from(values, {2, -1}).to(dtype).transpose(0, 1)).wait();
      };
      CHECK_ERROR(simulate(3, program),
                  dtype == DType::float64 ? "rank 1 passes NaN" : "rank 1 passes -infinity");
    }
  }
}

RANKS_TEST("the finite check passes what is not sent, and the identity of an empty shard") {
  on_ranks({4}, [](World& world) {
    const CheckMode checks({.finite = true});
    const Tensor x = Tensor::full({2}, world.rank() == 0 ? 5 : NAN);
    CHECK(identical(world.communicator().broadcast(x, 0).wait(), Tensor::full({2}, 5)));
    const DTensor few = ones({2}, DeviceMesh(world, {4}), {Shard(0)});
    CHECK((amax(few) + amin(few) + logsumexp(few, 0)).item<float>() == doctest::Approx(3.693147));
  });
}

RANKS_TEST("drifted replicas are named against the majority, with a global index") {
  on_ranks({6}, [](World& world) {
    const DeviceMesh mesh(world, {2, 3});
    std::vector<float> values(6, 1);
    const auto made = [&] {
      return from_local(Tensor::from(values, {2, 3}), mesh, {Shard(0), Replicate()});
    };
    check_replicas(made());
    if (world.rank() == 3) values[4] = 1.5;
    const DTensor x = made();
    if (world.rank() < 3) return check_replicas(x, "bias");
    CHECK_ERROR(check_replicas(x, "bias"), "bias: ", "drifted apart on rank 3",
                "element [3, 1] is 1.5 on rank 3, and 1 on rank 4");
  });
}

RANKS_TEST("terms and empty shards are no drift") {
  on_ranks({4}, [](World& world) {
    const CheckMode checks({.replicas = true});
    const DeviceMesh mesh(world, {2, 2});
    const Tensor term = Tensor::full({3}, world.rank() / 2 + 1);
    CHECK(sum(from_local(term, mesh, {Partial(), Replicate()})).item<float>() == 9);
    CHECK(sum(ones({1, 2}, mesh, {Shard(0), Replicate()})).item<float>() == 2);
  });
}

RANKS_TEST("the replica check sees a rank's own scalar and its own learning rate") {
  on_ranks({2, 3}, [](World& world) {
    const CheckMode checks({.replicas = true});
    const DeviceMesh mesh(world, {-1});
    const double own = world.rank() == 1 ? 2 : 1;
    const DTensor w = ones({3}, mesh).requires_grad();
    CHECK_ERROR(sum(w * own).item<float>(), "item: ", "apart on rank 1");
    CHECK_ERROR((w * own).full_tensor(), "full_tensor: ", "apart on rank 1");
    CHECK_ERROR(
        distribute_tensor(Tensor::full({4}, own), mesh, {Shard(0)}, {.from_own_copy = true}),
        "distribute_tensor: ", "apart on rank 1");
    nn::SGD optimizer({w}, {.lr = own});
    backward(sum(w));
    CHECK_ERROR(optimizer.step(), "SGD: ", "apart on rank 1");
  });
}

}  // namespace
}  // namespace tessera::testing
