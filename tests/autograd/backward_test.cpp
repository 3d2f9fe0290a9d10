#include "tessera/autograd/backward.h"

#include <thread>

#include "tessera/autograd/custom.h"
#include "tessera/autograd/recompute.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/ops/ops.h"
#include "tessera/tensor/memory.h"

#include "tests/support/dice.h"
#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

using Values = std::vector<double>;
using Names = std::vector<std::string>;

Values values(const DTensor& x) { return x.to_vector<double>(); }

/// Runs `body` with the leaf [1, 2, 3], cut over two ranks.
void with_leaf(const std::function<void(DTensor&)>& body) {
  on_ranks({2}, [&](World& world) {
    DTensor x = arange(1.0, 4.0, 1.0, DeviceMesh(world, {2}), {Shard(0)}).requires_grad();
    body(x);
  });
}

RANKS_TEST("nothing is recorded in a no-grad scope, where a leaf may change") {
  with_leaf([](DTensor& x) {
    CHECK_ERROR(x += 1, "add_", "NoGrad");
    {
      const NoGrad scope;
      CHECK(!(x * x).needs_grad());
      CHECK_ERROR(backward(sum(x)), "backward", "requires_grad");
      x += 1;
    }
    backward(sum(x * x));
    CHECK_EQ(values(x.grad()), Values{4, 6, 8});
  });
}

RANKS_TEST("gradients accumulate over passes without changing one that was handed out") {
  with_leaf([](DTensor& x) {
    backward(sum(x * x));
    const DTensor first = x.grad();
    backward(x * 2, {.grad = x});
    CHECK_EQ(values(x.grad()), Values{4, 8, 12});
    CHECK_EQ(values(first), Values{2, 4, 6});
    CHECK(x.grad().placements() == x.placements());
    x.zero_grad();
    CHECK(!x.grad().defined());
  });
}

RANKS_TEST("a second pass needs retain_graph") {
  with_leaf([](DTensor& x) {
    const DTensor y = sum(x * x);
    backward(y, {.retain_graph = true});
    backward(y);
    CHECK_ERROR(backward(y), "backward", "retain_graph");
    CHECK_EQ(values(x.grad()), Values{4, 8, 12});
  });
}

RANKS_TEST("an output of several elements needs a gradient of its shape") {
  with_leaf([](DTensor& x) {
    CHECK_ERROR(backward(x * x), "backward", "[3]");
    CHECK_ERROR(backward(x * x, {.grad = sum(x)}), "backward", "[3]", "[]");
  });
}

RANKS_TEST("grad gives the gradients of chosen inputs, and runs nothing beyond them") {
  with_leaf([](DTensor& x) {
    bool reached = false;
    register_hook(x, [&](const DTensor&) { return reached = true, DTensor(); });
    const DTensor inner = x * 2;
    const DTensor outer = inner * inner;
    const std::vector<DTensor> grads = grad(sum(outer * 3), {inner, outer});
    CHECK_EQ(values(grads[0]), Values{12, 24, 36});
    CHECK_EQ(values(grads[1]), Values{3, 3, 3});
    CHECK(!reached);
    CHECK_EQ(values(grad(sum(inner), {x})[0]), Values{2, 2, 2});
    CHECK(!x.grad().defined());
    CHECK_ERROR(grad(sum(x), {outer}), "grad", "input 0");
  });
}

RANKS_TEST("a hook sees the sum of all contributions once, and may replace it") {
  with_leaf([](DTensor& x) {
    const DTensor y = x * 2;
    std::vector<Values> seen;
    register_hook(y, [&](const DTensor& g) { return seen.push_back(values(g)), g * 10; });
    backward(sum(y * y + y));
    CHECK_EQ(seen, std::vector<Values>{{5, 9, 13}});
    CHECK_EQ(values(x.grad()), Values{100, 180, 260});
  });
}

RANKS_TEST("a hook that writes to a gradient leaves alone the one of another operand") {
  with_leaf([](DTensor& x) {
    const DTensor left = x * 2;
    const DTensor right = x * 3;
    register_hook(right, [](DTensor g) { return mul_(g, 10), g; });
    backward(sum((left + right) * x.detach()));
    CHECK_EQ(values(x.grad()), Values{32, 64, 96});
  });
}

RANKS_TEST("a custom function has its own gradient, with zeros for a result that is not used") {
  with_leaf([](DTensor& x) {
    const std::vector<DTensor> results = custom_function(
        "mine", {x},
        [](const std::vector<DTensor>& in) {
          return std::vector{floor(in[0] / 2), in[0]};
        },
        [](const CustomBackward& b) {
          return Gradients{b.grads[0] * b.operands[0] + b.grads[1] + b.results[0]};
        });
    backward(sum(results[0]));
    CHECK_EQ(values(x.grad()), Values{1, 3, 4});
  });
}

RANKS_TEST("a gradient of the wrong shape is refused") {
  with_leaf([](DTensor& x) {
    const DTensor y = custom_function(
        "mine", {x}, [](const std::vector<DTensor>& in) { return in; },
        [](const CustomBackward& b) { return Gradients{narrow(b.grad(), 0, 0, 2)}; })[0];
    CHECK_ERROR(backward(sum(y)), "mine", "[2]", "[3]");
  });
}

RANKS_TEST("what an op saved is not changed by a later write") {
  with_leaf([](DTensor& x) {
    DTensor factor = x.detach() * 2;
    const DTensor y = sum(x * factor);
    factor *= 100;
    backward(y);
    CHECK_EQ(values(x.grad()), Values{2, 4, 6});
  });
}

RANKS_TEST("an element that scatter overwrites gets no gradient") {
  with_leaf([](DTensor& x) {
    backward(sum(scatter(zeros({2}, x.mesh()), 0, arange(3, x.mesh()) % 2, x)));
    CHECK_EQ(values(x.grad()), Values{0, 1, 1});
  });
}

TEST_CASE("saved tensors are freed as backward goes") {
  simulate(1, [](World& world) {
    const DTensor x = ones({10000}, DeviceMesh(world, {1})).requires_grad();
    const int64_t each = x.local().nbytes();
    int64_t at_the_end = 0;
    DTensor y = x * 2;
    register_hook(
        y, [&](const DTensor&) { return at_the_end = memory_stats().bytes_in_use, DTensor(); });
    for (int layer = 0; layer < 20; ++layer) y = sin(y);
    y = sum(y);
    CHECK_GE(memory_stats().bytes_in_use, 21 * each);
    backward(y);
    CHECK_LT(at_the_end, 3 * each);
  });
}

TEST_CASE("a chain of 100,000 nodes is walked and freed without recursion") {
  simulate(1, [](World& world) {
    const DTensor x = ones({}, DeviceMesh(world, {1})).requires_grad();
    DTensor y = x;
    for (int i = 0; i < 100000; ++i) y = y + x;
    backward(y, {.retain_graph = true});
    CHECK_EQ(x.grad().item<double>(), 100001);
  });
}

RANKS_TEST("branches of one activation share one reduction of its gradient") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor x = sin(ones({3, 4}, mesh).requires_grad());
    const auto branch = [&] { return matmul(x, ones({4, 6}, mesh, {Shard(1)})); };
    const DTensor y = branch() * branch() + branch();
    Traffic traffic;
    backward(y, {.grad = ones_like(y)});
    CHECK_EQ(traffic.names, Names{"all_reduce"});
  });
}

TEST_CASE("all ranks reduce gradients in the same order, wherever their nodes lie in memory") {
  const auto program = [](World& world) {
    const DeviceMesh mesh(world, {4});
    Dice dice(world.rank());
    std::vector<DTensor> leaves(12);
    for (const int i : dice.permutation(12)) leaves[i] = ones({i + 1}, mesh).requires_grad();
    std::vector<int> order;
    DTensor total = zeros({}, mesh);
    for (int i = 0; i < 12; ++i) {
      register_hook(leaves[i],
                    [&order, i](const DTensor&) { return order.push_back(i), DTensor(); });
      total = total + sum(ones({4, 1}, mesh, {Shard(0)}) * leaves[i]);
    }
    backward(total + sum(cat(leaves) * ones({4, 1}, mesh, {Shard(0)})));
    return order;
  };
  for (const std::vector<int>& order : simulate(4, program, {.schedule = Schedule::parallel})) {
    CHECK_EQ(order, std::vector<int>{11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0});
  }
}

TEST_CASE("a graph may be continued on another thread, or after its rank has returned") {
  const std::vector<DTensor> made = simulate(1, [](World& world) {
    const DTensor w = ones({}, DeviceMesh(world, {1})).requires_grad();
    return std::vector{w, w * 2 * 1 * 1};
  })[0];
  DTensor loss;
  std::thread([&] { loss = made[1] * 3; }).join();
  CHECK_EQ(grad(loss * 5, {made[0]})[0].item<float>(), 30);
}

TEST_CASE("a long chain of closures that hold tensors is freed without recursion") {
  simulate(1, [](World& world) {
    const DTensor w = ones({4}, DeviceMesh(world, {1})).requires_grad();
    const int64_t before = memory_stats().bytes_in_use;
    {
      DTensor h = w;
      for (int i = 0; i < 20000; ++i) {
        h = recompute([h](const std::vector<DTensor>& in) { return in[0] * h; }, {w});
      }
    }
    CHECK_EQ(memory_stats().bytes_in_use, before);
  });
}

RANKS_TEST("set_grad replaces a leaf's gradient, laid out like the leaf") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3});
    const DTensor w = ones({2}, mesh, {Shard(0)}).requires_grad();
    w.set_grad(sum(ones({4, 2}, mesh, {Shard(0)}), 0));
    CHECK(w.grad().layout() == w.layout());
    backward(sum(w));
    CHECK_EQ(w.grad().to_vector<float>(), std::vector<float>{5, 5});
    CHECK_ERROR(w.set_grad(ones({3}, mesh)), "set_grad", "[2]", "[3]");
    CHECK_ERROR((w * 2).set_grad(w), "set_grad", "leaf");
    w.set_grad({});
    CHECK_FALSE(w.grad().defined());
  });
}

}  // namespace
}  // namespace tessera::testing
