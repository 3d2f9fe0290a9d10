// Programs whose ranks do not mean the same tensor get an error, and no answer.

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

TEST_CASE("ranks that give a tensor different shapes or placements and only sum it") {
  using Program = DTensor (*)(const DeviceMesh& mesh, int rank);
  const Program programs[] = {
      [](const DeviceMesh& mesh, int rank) { return sum(ones({4 + rank}, mesh, {Shard(0)})); },
      [](const DeviceMesh& mesh, int rank) {
        return mean(ones({4, 4}, mesh, {Shard(rank)})) / 2;
      },
      [](const DeviceMesh& mesh, int rank) {
        return amax(exp(sum(ones({4, 2 + rank}, mesh, {Shard(0)}), 1)));
      },
      [](const DeviceMesh& mesh, int rank) {
        const DTensor x = ones({4 + rank}, mesh, {Shard(0)});
        return matmul(x, x) + 1;
      },
      [](const DeviceMesh& mesh, int rank) {
        return sum(einsum("i,j->j", {ones({4 + rank}, mesh, {Shard(0)}), ones({2}, mesh)}));
      },
      [](const DeviceMesh& mesh, int rank) {
        const DeviceMesh other(mesh.world(), {2}, {.ranks = {1, 0}});
        return mean(ones({4 + rank}, mesh, {Shard(0)})).redistribute(other, {Replicate()});
      },
      [](const DeviceMesh& mesh, int rank) {
        const DTensor w = ones({}, mesh).requires_grad();
        backward(mean(ones({4 + rank}, mesh, {Shard(0)}) * w));
        return w.grad();
      },
      [](const DeviceMesh& mesh, int rank) {
        const DTensor w = ones({4 + rank}, mesh, {Shard(0)}).requires_grad();
        w.set_grad(ones_like(w));
        return full({}, nn::clip_grad_norm_({w}, 1), mesh);
      },
  };
  for (const Program program : programs) {
    const auto run = [&](World& world) {
      program(DeviceMesh(world, {2}), world.rank()).item<float>();
    };
    CHECK_ERROR(simulate(2, run), "disagree", "layouts");
  }
}

TEST_CASE("a shape that a rank outside the mesh cannot know is refused when it is sent there") {
  const auto counts = [](int64_t minlength) {
    return simulate(3, [&](World& world) {
      const DTensor values = arange(4, DeviceMesh(world, {2}, {.ranks = {0, 1}}), {Shard(0)});
      const DTensor own = bincount(values, {.minlength = minlength});
      return own.redistribute(DeviceMesh(world, {3}), {Replicate()}).to_vector<int64_t>();
    })[2];
  };
  CHECK_ERROR(counts(0), "bincount", "minlength");
  CHECK_ERROR(counts(2), "bincount", "minlength");
  CHECK_EQ(counts(5), std::vector<int64_t>{1, 1, 1, 1, 0});
}

}  // namespace
}  // namespace tessera::testing
