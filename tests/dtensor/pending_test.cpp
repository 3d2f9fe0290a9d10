// When a reduction stays pending, and what a tensor remembers of one.

#include <cmath>

#include "tessera/tessera.h"

#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

using Names = std::vector<std::string>;
using Floats = std::vector<float>;

/// A pending sum of [1, -2], whose terms are large and cancel.
DTensor cancelling(const DeviceMesh& mesh) {
  const Tensor rows = Tensor::from<float>({4096, 4096, 1, -2, -4096, -4096}, {3, 2});
  return sum(distribute_tensor(rows, mesh, {Shard(0)}, {.from_own_copy = true}), 0);
}

bool is_pending(const DTensor& x) { return !x.layout().pending().empty(); }

RANKS_TEST("a floating sum stays pending through just the ops that cannot spoil it") {
  on_ranks({2, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const DTensor p = cancelling(mesh);
    const DTensor r = ones({2}, mesh);
    const DTensor cut = ones({2, 4}, mesh, {Shard(1)});
    Traffic traffic;
    for (const DTensor& y :
         {flip(p, 0), sum(p), mean(p), cumsum(p, 0), -p, to(p, DType::float64), p + p, p - p,
          p * 0.5, -1 * p, p / 3, cat({p, r}), linear(select(cut, 0, 0), cut, r)}) {
      CHECK(is_pending(y));
    }
    CHECK_EQ(traffic.names, Names());
    for (const DTensor& y : {p + 1, r - p, p * 2, p / 0.5, p * r, p / r, matmul(p, r),
                             to(p, DType::bfloat16), linear(r, ones({2, 2}, mesh), p)}) {
      CHECK_FALSE(is_pending(y));
    }
    CHECK_EQ(traffic.names, Names{"all_reduce"});
  });
}

RANKS_TEST("huge factors, small addends and infinities meet a pending sum as on one device") {
  on_ranks({1, 2, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const DTensor keep = index_select(ones({4}, mesh, {Shard(0)}), 0, arange(4, mesh));
    const DTensor masked = arange(0.5, 4., 1., mesh) + (1 - keep) * -1e9;
    CHECK_EQ(masked.to_vector<float>(), Floats{0.5, 1.5, 2.5, 3.5});
    CHECK_EQ((cancelling(mesh) * 1e38).to_vector<float>(), Floats{1e38F, -2e38F});
    CHECK_EQ((cancelling(mesh) + 0x1p-20).to_vector<float>(), Floats{1 + 0x1p-20F, 0x1p-20F - 2});
    const Floats infinities = {INFINITY, -INFINITY};
    CHECK_EQ((cancelling(mesh) * full({2}, INFINITY, mesh)).to_vector<float>(), infinities);
    CHECK_EQ((cancelling(mesh) / zeros({2}, mesh)).to_vector<float>(), infinities);
  });
}

RANKS_TEST("integers stay pending through every linear op, since they are exact") {
  on_ranks({2}, [](World& world) {
    const DTensor p = sum(arange(5, DeviceMesh(world, {2}), {Shard(0)}));
    CHECK(is_pending(p * 7 + 1));
    CHECK_EQ((p * 7 + 1).item<int64_t>(), 71);
  });
}

RANKS_TEST("a gradient's pending contributions are reduced once, before the others are added") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor w = distribute_tensor(Tensor::from<float>({1e9, -1e9}, {1, 2}), mesh, {Shard(1)});
    const DTensor leaf = ones({1, 1}, mesh).requires_grad();
    for (const DTensor& x : {leaf, leaf * 1}) {
      leaf.zero_grad();
      const DTensor first = sum(matmul(x, w));
      const DTensor second = sum(x);
      const DTensor loss = first + second + sum(matmul(x, w));
      Traffic traffic;
      backward(loss);
      CHECK_EQ(traffic.names, Names{"all_reduce"});
      CHECK_EQ(leaf.grad().item<float>(), 1);
    }
  });
}

RANKS_TEST("einsum multiplies before it sums a cut label, and so moves nothing") {
  on_ranks({2, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const DTensor a = arange(1., 4., 1., mesh, {Shard(0)}).requires_grad();
    const DTensor b = distribute_tensor(Tensor::from<float>({2, INFINITY}), mesh, {Replicate()});
    Traffic traffic;
    const DTensor y = einsum("i,j->j", {a, b});
    CHECK_EQ(traffic.names, Names());
    CHECK_EQ(y.to_vector<float>(), Floats{12, INFINITY});
    backward(sum(einsum("i,j->j", {a, narrow(b, 0, 0, 1)})));
    CHECK_EQ(a.grad().to_vector<float>(), Floats{2, 2, 2});
  });
}

RANKS_TEST("an in-place op leaves its target's placements as they are") {
  struct Change {
    void (*run)(DTensor& x, const DTensor& other);
    Floats wanted;
  };
  const Change changes[] = {
      {[](DTensor& x, const DTensor& y) { x += y; }, {4, 1}},
      {[](DTensor& x, const DTensor& y) { x *= y; }, {3, -6}},
      {[](DTensor& x, const DTensor&) { x -= 1; }, {2, 2}},
      {[](DTensor& x, const DTensor& y) { copy_(x, y); }, {1, -2}},
      {[](DTensor& x, const DTensor& y) { copy_(x, sum(y)); }, {-1, -1}},
      {[](DTensor& x, const DTensor&) { clamp_(x, {.max = 2}); }, {2, 2}},
      {[](DTensor& x, const DTensor& y) { write_slice_(x, narrow(y, 0, 1, 1), 0, 0); }, {-2, 3}},
  };
  on_ranks({4}, [&](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    for (const char* text : {"R,R", "S0,R", "R,P(sum)", "P(sum),R", "P(avg),S0", "P(max),P(max)"}) {
      for (const Change& change : changes) {
        for (const bool recorded : {false, true}) {
          INFO(std::string(text), ", change ", &change - changes, recorded ? ", recorded" : "");
          const Placements placements = parse_placements(text);
          DTensor x = full({2}, 3., mesh, placements);
          const DTensor other = cancelling(mesh["tp"]).redistribute(mesh, {Replicate(), Partial()});
          change.run(x, other.requires_grad(recorded));
          CHECK_EQ(to_string(x.placements()), to_string(placements));
          CHECK_EQ(x.to_vector<float>(), change.wanted);
        }
      }
    }
  });
}

RANKS_TEST("a reduction is paid for once, whatever uses it, until the tensor changes") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3});
    DTensor p = cancelling(mesh);
    Traffic traffic;
    sin(p);
    CHECK_EQ(abs(flip(unsqueeze(p, 0), 1)).to_vector<float>(), Floats{2, 1});
    CHECK_EQ((p * ones({2}, mesh, {Shard(0)})).local().numel(), world.rank() < 2 ? 1 : 0);
    p += 1;
    p *= 2;
    CHECK_EQ(p.to_vector<float>(), Floats{4, -2});
    CHECK_EQ(traffic.names, Names{"all_reduce"});
    p += cancelling(mesh);
    CHECK_EQ(p.to_vector<float>(), Floats{5, -4});
  });
}

RANKS_TEST("reading a tensor on one slice changes no layout and no collective of the others") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const auto program = [&](bool reads) {
      const DTensor p = cancelling(mesh["tp"]);
      if (reads && mesh.coordinate("dp") == 0) p.to_vector<float>();
      const DTensor r = ones({2}, mesh, {Shard(0), Replicate()});
      std::string seen;
      for (const DTensor& y : {p * 2, p / 2, -p, p + p, p + r, p / 2 + r, flip(p, 0) * r,
                               p.redistribute(mesh, {Shard(0), Shard(0)})}) {
        seen += to_string(y) + "\n";
      }
      return seen;
    };
    CHECK_EQ(program(true), program(false));
  });
}

RANKS_TEST(
    "in strict mode a sum passes every linear op, and one that was read goes on being used") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor p = cancelling(mesh);
    DTensor r = ones({2}, mesh);
    const StrictMode strict;
    CHECK(is_pending(matmul(p * r * 2 + 1, r)));
    CHECK_ERROR(abs(p * 2), "strict mode");
    p.to_vector<float>();
    CHECK(is_pending(p * 2));
    Traffic traffic;
    CHECK_EQ(abs(p * 2 + 1).to_vector<float>(), Floats{3, 3});
    CHECK_EQ(traffic.names, Names());
    CHECK(is_pending(r += cancelling(mesh)));
  });
}

RANKS_TEST("a user's rule keeps the permissions that it declares") {
  const CustomOp tripled({"tripled",
                          [](const Signature& call) {
                            Rule rule;
                            const Rule::Term term = rule.free(call.shapes[0]);
                            return rule.operand(term).result(term, call.dtypes[0]).linear_in({0});
                          },
                          [](const Call& call, const Attributes&) {
                            Floats values = call[0].to_vector<float>();
                            for (float& value : values) value *= 3;
                            return std::vector{Tensor::from(values)};
                          }});
  on_ranks({2}, [&](World& world) {
    const DTensor y = tripled({cancelling(DeviceMesh(world, {2}))});
    CHECK(is_pending(y));
    CHECK_EQ(y.to_vector<float>(), Floats{3, -6});
  });
}

RANKS_TEST("optimizers, clipping and gathering take parameters and gradients that are pending") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", -1}});
    DTensor w = ones({2}, mesh).requires_grad();
    nn::SGD sgd({w}, {.lr = 1, .momentum = 0.5, .weight_decay = 1});
    backward(sum(w));
    {
      const StrictMode strict;
      const NoGrad unrecorded;
      DTensor gradient = w.grad();
      CHECK(is_pending(w += cancelling(mesh)));
      CHECK(is_pending(gradient += cancelling(mesh) + 2 * ones({2}, mesh) - 1));
    }
    // The weights are [2, -1], and the gradient [3, 0].
    CHECK_EQ(nn::clip_grad_norm_({w}, 10), 3);
    sgd.step();
    CHECK_EQ(w.to_vector<float>(), Floats{-3, 0});

    const DeviceMesh grid(world, {{"dp", 1}, {"tp", -1}});
    const DTensor pending = full({2}, 2., grid, {Replicate(), Partial()}).requires_grad();
    nn::AdamW adam({pending}, {.lr = 0.5, .eps = 0, .weight_decay = 0});
    backward(sum(pending * pending));
    adam.step();
    CHECK(is_pending(pending));
    CHECK_LT(distance(pending.full_tensor().local(), Tensor::full({2}, 1.5)), 1e-6);
  });
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const nn::LayerNorm norm(2);
    nn::fully_shard(norm, mesh["dp"]);
    nn::initialize(norm, mesh);
    const NoGrad unrecorded;
    DTensor stored = norm.weight.stored();
    {
      const StrictMode strict;
      stored += cancelling(mesh["tp"]).redistribute(mesh, {Shard(0), Partial()});
    }
    REQUIRE(is_pending(stored));
    CHECK_EQ(norm.weight.value().to_vector<float>(), Floats{2, -1});
  });
}

RANKS_TEST("what is computed from a pending sum that was read needs no reduction of its own") {
  on_ranks({2}, [](World& world) {
    DTensor p = cancelling(DeviceMesh(world, {2}));
    p.to_vector<float>();
    Traffic traffic;
    p /= 4;
    const DTensor y = to(cat({-p, unsqueeze(mean(p + p), 0)}), DType::float64);
    CHECK(is_pending(y));
    const StrictMode strict;
    CHECK_EQ(abs(y).to_vector<float>(), Floats{0.25, 0.5, 0.25});
    CHECK_EQ(traffic.names, Names());
  });
}

RANKS_TEST("in strict mode too, slices that have read different things get the same layouts") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const DTensor p = cancelling(mesh["tp"]);
    const DTensor q = cancelling(mesh["tp"]);
    q.to_vector<float>();
    if (mesh.coordinate("dp") == 0) p.to_vector<float>();
    const StrictMode strict;
    CHECK_EQ(sum(q * p + ones({2}, mesh, {Shard(0), Replicate()})).item<float>(), 7);
  });
}

RANKS_TEST("a recomputation has the mode of the first run, and leaves out the last reduction") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor x = ones({3, 4}, mesh);
    const DTensor w = ones({4, 4}, mesh, {Shard(0)}).requires_grad();
    const auto block = [&](const std::vector<DTensor>& in) { return x + matmul(x, in[0]); };
    const DTensor y = sum(recompute(block, {w}));
    Traffic traffic;
    backward(y);
    CHECK_EQ(traffic.names, Names());

    const auto product = [&](const std::vector<DTensor>& in) {
      return einsum("ij,kj->k", {in[0], x});
    };
    const DTensor z = sum(recompute(product, {w}));
    const StrictMode strict;
    backward(z);
    CHECK_EQ(w.grad().to_vector<float>(), Floats(16, 6));
  });
}

}  // namespace
}  // namespace tessera::testing
