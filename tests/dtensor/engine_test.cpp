#include "tessera/autograd/backward.h"
#include "tessera/autograd/custom.h"
#include "tessera/base/detail/bounded_cache.h"
#include "tessera/dtensor/distribute.h"
#include "tessera/dtensor/oversight.h"
#include "tessera/ops/ops.h"

#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

using Names = std::vector<std::string>;

DTensor counting(const Shape& shape, const DeviceMesh& mesh, const char* placements) {
  return distribute_tensor(iota(shape, DType::float64), mesh, parse_placements(placements),
                           {.from_own_copy = true});
}

int& rules_made() {
  static int count = 0;
  return count;
}

Rule counted_rule(const Signature& call) {
  ++rules_made();
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  return rule.operand(term).result(term, call.dtypes[0]);
}

std::vector<Tensor> same_shard(const Call& call, const Attributes& /*attributes*/) {
  return {call[0]};
}

TEST_CASE("ops give one rank's answer on a mesh of five dims") {
  simulate(32, [](World& world) {
    const auto program = [](const DeviceMesh& mesh, const char* of_x, const char* of_w) {
      const DTensor x = counting({3, 5, 6}, mesh, of_x).requires_grad();
      const DTensor y = softmax(matmul(x, counting({6, 7}, mesh, of_w)) / 1000, -1);
      backward(sum(y * y));
      return x.grad().full_tensor().local();
    };
    const DeviceMesh mesh(world, {2, 2, 2, 2, 2});
    CHECK_LT(distance(program(mesh, "S0,Z1,S2,P(sum),S1", "S1,S0,R,S1,P(sum)"),
                      program(mesh.local(), "R", "R")),
             1e-12);
  });
}

TEST_CASE("a plan is made once, and ever new lengths push out only the plans that are not in use") {
  const CustomOp op({"counted", counted_rule, same_shard});
  simulate(1, [&](World& world) {
    const DeviceMesh mesh(world, {1}, {.device = Device::meta});
    const auto plans_for = [&](int64_t length) {
      const int before = rules_made();
      op({zeros({length}, mesh)});
      return rules_made() - before;
    };
    CHECK_EQ(plans_for(1) + plans_for(2), 2);
    int remade = 0;
    for (size_t length = 3; length < 3 * detail::BoundedCache<int>::kGeneration; ++length) {
      plans_for(static_cast<int64_t>(length));
      remade += plans_for(1);
    }
    CHECK_EQ(remade, 0);
    CHECK_EQ(plans_for(2), 1);
  });
}

RANKS_TEST("a candidate that needs no communication wins") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const auto of = [&](const char* placements) { return counting({4, 4}, mesh, placements); };
    Traffic traffic;
    CHECK_EQ(to_string(matmul(of("S1"), of("R")).placements()), "(Partial(sum))");
    CHECK_EQ(to_string(matmul(of("R"), of("S1")).placements()), "(Shard(1))");
    CHECK_EQ(to_string(matmul(of("R"), of("R")).placements()), "(Replicate)");
    CHECK_EQ(to_string((of("P(sum)") + of("P(sum)")).placements()), "(Partial(sum))");
    CHECK_EQ(to_string(exp(of("P(max)")).placements()), "(Partial(max))");
    CHECK_EQ(traffic.names, Names());
  });
}

RANKS_TEST("strict mode refuses implicit communication, and only that, until its scope ends") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor x = counting({4, 6}, mesh, "S1");
    const DTensor row = counting({24}, mesh, "S0");
    {
      const StrictMode strict;
      CHECK_ERROR(searchsorted(row, row), "searchsorted", "operand 0", "(Shard(0))", "(Replicate)",
                  "96 bytes");
      CHECK_ERROR(sort(x), "sort", "dim 1", "(Shard(1))");
      CHECK_ERROR(sin(sum(x)), "sin", "Partial(sum)");
      CHECK_EQ(sum(x + x.redistribute({Replicate()})).item<double>(), 552);
      {
        const StrictMode relaxed(false);
        CHECK_NOTHROW(sort(x));
      }
      CHECK_ERROR(sort(x), "strict");
    }
    CHECK_NOTHROW(sort(x));
  });
}

RANKS_TEST("strict mode sees every step of a composed op, and names the op that was called") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const DTensor x = counting({4, 6}, mesh, "S0,S1");
    DTensor target = counting({4, 6}, mesh["tp"], "S1");
    Traffic traffic;
    const StrictMode strict;
    CHECK_ERROR(softmax(x, 1), "softmax: in strict mode", "of its step", "Partial(max)");
    CHECK_ERROR(layer_norm(x), "layer_norm: in strict mode");
    CHECK_ERROR(var(x, 0), "var: in strict mode");
    CHECK_ERROR(topk(x, 1), "topk: in strict mode");
    CHECK_ERROR(cumsum(x, 0), "cumsum: in strict mode");
    CHECK_ERROR(target += x, "add_: in strict mode");
    CHECK_ERROR(write_slice_(target, x, 0, 0), "write_slice_: in strict mode");
    CHECK_ERROR(sort(x), "sort: in strict mode dim 1");
    CHECK_EQ(traffic.names, Names());
  });
}

RANKS_TEST("explain lists the rule and the candidates, the chosen one first") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor a = counting({4, 6}, mesh, "S1");
    const DTensor b = counting({6, 2}, mesh, "S0");
    matmul(a, b);
    const std::string lines = explain([&] { matmul(a, b); });
    INFO(lines);
    CHECK(lines.starts_with("matmul: [a, b], [b, c] -> [a, c]; b: sum"));
    const size_t chosen = lines.find("* (Shard(1)), (Shard(0)) -> (Partial(sum))");
    const size_t other = lines.find("  (Replicate), (Replicate) -> (Replicate)");
    CHECK_LT(chosen, other);
    CHECK_LT(other, lines.find("s, communicates"));
    CHECK(lines.ends_with("s, communicates\n"));
  });
}

TEST_CASE("explain stars the candidate that runs, also where a tie was broken") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {{"x", 2}});
    const DTensor a = ones({100}, mesh, {Shard(0, Split::sizes({60, 40}))});
    const DTensor b = ones({100}, mesh, {Shard(0)});
    DTensor sum;
    const std::string lines = explain([&] { sum = a + b; });
    const size_t star = lines.find("  * ");
    const std::string starred = lines.substr(star, lines.find('\n', star) - star);
    CHECK_EQ(sum.placements(), Placements{Shard(0)});
    CHECK_EQ(starred.find("sizes"), std::string::npos);
  });
}

RANKS_TEST("operands on different slices of one root meet on the mesh that has both") {
  on_ranks({6}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 3}});
    const DTensor x = counting({3, 2}, mesh["dp"], "S0");
    const DTensor w = counting({2, 4}, mesh["tp"], "S1").requires_grad();
    Traffic traffic;
    const DTensor y = matmul(x, w);
    CHECK_EQ(traffic.names, Names());
    CHECK(y.mesh() == mesh);
    CHECK_EQ(to_string(y.placements()), "(Shard(0), Shard(1))");
    backward(sum(y));
    CHECK(w.grad().mesh() == mesh["tp"]);
    CHECK_EQ(w.grad().to_vector<double>(), std::vector<double>{6, 6, 6, 6, 9, 9, 9, 9});
  });
}

RANKS_TEST("operands on unrelated meshes are refused") {
  on_ranks({4}, [](World& world) {
    DTensor x = ones({2}, DeviceMesh(world, {4}));
    const DTensor y = ones({2}, DeviceMesh(world, {2, 2}, {.ranks = {3, 1, 2, 0}}));
    CHECK_ERROR(x + y, "add", "root mesh", "redistribute");
    CHECK_ERROR(x + x.to_local(), "add", "from_local");
    CHECK_ERROR(x += y, "add", "redistribute");
    CHECK_ERROR(copy_(x, y), "copy_", "redistribute");
  });
}

RANKS_TEST("ranks outside the mesh pass through ops and backward with the same shapes") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {2}, {.ranks = {2, 0}});
    const DTensor table = counting({5, 4}, mesh, "S1").requires_grad();
    const DTensor ids = arange(3, mesh, {Shard(0)}) % 5;
    Traffic traffic;
    DTensor x = layer_norm(dropout(cumsum(embedding(ids, table), 1), 0.5));
    write_slice_(x, topk(x, 2).values, 1, 1);
    backward(cross_entropy(x, argmax(x, 1)) + sum(bernoulli(sigmoid(x))));
    CHECK_EQ(multinomial(exp(x), 2).shape(), Shape{3, 2});
    CHECK_EQ(table.grad().shape(), Shape{5, 4});
    CHECK_EQ(table.grad().local().numel(), mesh.is_member() ? 10 : 0);
    CHECK_EQ(traffic.names.empty(), !mesh.is_member());
  });
}

TEST_CASE("a custom op whose rule or kernel does not fit the call is refused") {
  const auto wrong_rule = [](const Signature& call) {
    Rule rule;
    const Rule::Factor factor = rule.free(7);
    return rule.operand({factor}).result({factor}, call.dtypes[0]);
  };
  const auto wrong_kernel = [](const Call&, const Attributes&) {
    return std::vector<Tensor>{Tensor::empty({7})};
  };
  simulate(1, [&](World& world) {
    const DTensor x = ones({3}, DeviceMesh(world, {1})).requires_grad();
    CHECK_ERROR(CustomOp({"mine", wrong_rule, same_shard})({x}), "mine", "[3]");
    CHECK_ERROR(CustomOp({"mine", counted_rule, wrong_kernel})({x}), "mine", "[7]", "[3]");
    CHECK_ERROR(backward(sum(CustomOp({"mine", counted_rule, same_shard})({x}))), "mine",
                "no gradient");
  });
}

}  // namespace
}  // namespace tessera::testing
