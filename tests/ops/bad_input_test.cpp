#include "tessera/ops/ops.h"

#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

template <class Target>
constexpr int kInPlaceForms = requires(DTensor y) {
  add_(std::declval<Target>(), y);
} + requires(DTensor y) { std::declval<Target>() *= y; } + requires(DTensor y) {
  copy_(std::declval<Target>(), y);
} + requires { fill_(std::declval<Target>(), 0); } + requires {
  clamp_(std::declval<Target>(), {});
} + requires(DTensor y) { write_slice_(std::declval<Target>(), y, 0, 0); };

// A write to a temporary, such as a slice, would be lost.
static_assert(kInPlaceForms<DTensor&> == 6);
static_assert(kInPlaceForms<DTensor> == 0);
static_assert(kInPlaceForms<const DTensor&> == 0);

RANKS_TEST("errors of shape and dtype name the op and come before anything is sent") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    DTensor x = ones({4, 3}, mesh, {Partial()});
    const DTensor row = ones({5}, mesh, {Shard(0)});
    DTensor whole = arange(4, mesh, {Shard(0)});
    Traffic traffic;
    CHECK_ERROR(x + row, "add", "[4, 3]", "[5]");
    CHECK_ERROR(x + DTensor(), "add", "undefined");
    CHECK_ERROR(lerp(x, x, row), "lerp", "[5]");
    CHECK_ERROR(where(x, x, 0), "where", "float32");
    CHECK_ERROR(masked_fill(x, x, 0), "masked_fill", "float32");
    CHECK_ERROR(pow(whole, -1), "pow", "-1");
    CHECK_ERROR(tril(row), "tril", "[5]");
    CHECK_ERROR(sum(x, 2), "sum", "2");
    CHECK_ERROR(sum(x, {0, -2}), "sum");
    CHECK_ERROR(mean(whole), "mean", "int64");
    CHECK_ERROR(amax(narrow(x, 0, 0, 0), 0), "amax", "[0, 3]");
    CHECK_ERROR(topk(x, 4), "topk", "4", "3");
    CHECK_ERROR(reshape(x, {5, -1}), "reshape", "[4, 3]");
    CHECK_ERROR(unflatten(x, 0, {3, -1}), "unflatten");
    CHECK_ERROR(flatten(x, 1, 0), "flatten");
    CHECK_ERROR(permute(x, {0, 0}), "permute");
    CHECK_ERROR(expand(x, {4, 6}), "expand", "[4, 6]");
    CHECK_ERROR(narrow(x, 0, 3, 2), "narrow", "[4, 3]");
    CHECK_ERROR(select(x, 1, -4), "select", "-4");
    CHECK_ERROR(split(x, {1, 2}), "split", "[1, 2]");
    CHECK_ERROR(chunk(x, 0), "chunk", "0");
    CHECK_ERROR(cat({x, row}), "cat", "[5]");
    CHECK_ERROR(matmul(x, x), "matmul", "3 columns", "4 rows");
    CHECK_ERROR(matmul(whole, x), "matmul", "int64", "float32");
    CHECK_ERROR(einsum("ij,j", {x, row}), "einsum", "3", "5");
    CHECK_ERROR(einsum("ij->k", {x}), "einsum", "\"k\"");
    CHECK_ERROR(einsum("ij,j,j", {x, select(x, 0, 0), to(narrow(row, 0, 0, 3), DType::float64)}),
                "einsum", "float64");
    CHECK_ERROR(embedding(row, x), "embedding", "float32");
    CHECK_ERROR(gather(x, 0, whole), "gather", "[4]", "[4, 3]");
    CHECK_ERROR(cross_entropy(x, narrow(whole, 0, 0, 3)), "cross_entropy", "[4]", "[3]");
    CHECK_ERROR(layer_norm(x, row), "layer_norm", "[5]");
    CHECK_ERROR(dropout(x, 1.5), "dropout", "1.5");
    CHECK_ERROR(arange(0, 5, -1, mesh), "arange", "-1");
    CHECK_ERROR(randint(0, 300, {2}, mesh, {}, {.dtype = DType::uint8}), "randint", "uint8", "299");
    CHECK_ERROR(whole /= 2, "div_", "int64");
    CHECK_ERROR(x += ones({2, 4, 3}, mesh), "add_", "[2, 4, 3]");
    CHECK_ERROR(write_slice_(whole, row, 0, 0), "write_slice_", "[5]");
    CHECK_EQ(traffic.names, std::vector<std::string>());
  });
}

TEST_CASE("an index out of range is named by the rank that sees it, and ends the job") {
  using Use = DTensor (*)(const DTensor& table, const DTensor& index);
  const std::pair<const char*, Use> uses[] = {
      {"embedding", [](auto& x, auto& i) { return embedding(i, x); }},
      {"index_select", [](auto& x, auto& i) { return index_select(x, 0, i); }},
      {"index_add", [](auto& x, auto& i) { return index_add(x, 0, i, x); }},
      {"gather", [](auto& x, auto& i) { return gather(x, 1, unsqueeze(i, 1)); }},
      {"scatter", [](auto& x, auto& i) { return scatter(x, 1, unsqueeze(i, 1), 0); }},
      {"scatter_add", [](auto& x, auto& i) { return scatter_add(x, 1, unsqueeze(i, 1), x); }},
      {"one_hot", [](auto&, auto& i) { return one_hot(i, 4); }},
      {"cross_entropy", [](auto& x, auto& i) { return cross_entropy(x, i); }},
  };
  for (const auto& use : uses) {
    for (const int64_t bad : {int64_t{4}, int64_t{-1}, int64_t{1} << 40}) {
      for (const int dim : {0, 1}) {
        const auto program = [&](World& world) {
          const DeviceMesh mesh(world, {2});
          const DTensor index = where(arange(4, mesh, {Shard(0)}) == 3, bad, 0);
          use.second(ones({4, 4}, mesh, {Shard(dim)}), index).to_vector<double>();
        };
        CHECK_ERROR(simulate(2, program), use.first, "index " + std::to_string(bad), "below 4");
      }
    }
  }
}

TEST_CASE("values that an op has no answer for are refused") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    const DTensor counts = arange(3, mesh);
    const DTensor reals = to(counts, DType::float32);
    CHECK_ERROR(counts % counts, "remainder", "divisor is 0");
    CHECK_ERROR(floor_divide(counts, 0), "floor_divide", "divisor is 0");
    CHECK_ERROR(bincount(counts - 1), "bincount", "-1");
    CHECK_ERROR(bernoulli(reals), "bernoulli", "outside 0 to 1");
    CHECK_ERROR(multinomial(reals - 1, 1), "multinomial", "negative");
    CHECK_ERROR(multinomial(reals, 3), "multinomial", "fewer than 3");
  });
}

}  // namespace
}  // namespace tessera::testing
