#include "tessera/testing/meshes.h"

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

TEST_CASE("a right body agrees with one rank on all awkward meshes") {
  CHECK(compare_with_one_rank([](const DeviceMesh& mesh) {
    const DTensor w = randn({5, 3}, mesh, {Replicate(), Shard(0)}).requires_grad();
    const DTensor loss = mean(tanh(matmul(randn({4, 5}, mesh, {Shard(0), Replicate()}), w)));
    backward(loss);
    return std::vector{loss, w.grad()};
  }));
}

TEST_CASE("a mean of the ranks' means is caught, with the mesh and the element") {
  const auto body = [](const DeviceMesh& mesh) {
    const DTensor own = mean(arange(0, 4, 1, mesh).redistribute({Shard(0)}).to_local() * 1.0);
    return from_local(own.local(), mesh, {Partial(ReduceOp::avg)});
  };
  CHECK(compare_with_one_rank(body, {.meshes = {{{2}}, {{4}}}}));
  const Comparison same = compare_with_one_rank(body, {.dim_names = {"dp"}});
  CHECK(!same);
  CHECK(same.message.starts_with("on the mesh dp=3, result 0 on rank 0 has "));
  CHECK(same.message.ends_with("nan at [], not 1.5 as on one rank"));
}

TEST_CASE("the tolerance follows a result's magnitude and dtype") {
  const auto times_ranks = [](const DeviceMesh& mesh) {
    return ones({2}, mesh) * (1e-5 * mesh.size());
  };
  CHECK(!compare_with_one_rank(times_ranks));
  CHECK(compare_with_one_rank(times_ranks, {.absolute_tolerance = 1e-4}));
  CHECK_ERROR(compare_with_one_rank(times_ranks, {.absolute_tolerance = -1}), "tolerance -1");

  const auto narrow = [](const DeviceMesh& mesh) {
    const DTensor x = to(randn({9, 40}, mesh, {Replicate(), Shard(1)}), DType::bfloat16);
    return matmul(x, transpose(x, 0, 1));
  };
  CHECK(compare_with_one_rank(narrow));
  CHECK(!compare_with_one_rank(narrow, {.tolerance = 1e-4}));
}

TEST_CASE("what a body throws is a failure, and so is a body without results") {
  const auto picky = [](const DeviceMesh& mesh) {
    if (mesh.size("tp") == 7) throw std::runtime_error("seven");
    return ones({1}, mesh);
  };
  CHECK(compare_with_one_rank(picky).message == "on the mesh dp=1,tp=7, rank 0: seven");
  CHECK(!compare_with_one_rank([](const DeviceMesh&) { return std::vector<DTensor>(); }));
  CHECK_ERROR(compare_with_one_rank(picky, {.dim_names = {}}), "0 names");
  CHECK_ERROR(compare_with_one_rank(picky, {.meshes = {{{-1}}}}), "size -1");
}

}  // namespace
}  // namespace tessera::testing
