// A program that forbids all hidden traffic, and counts on pending sums to pass through linear ops.

#include "expect.h"

using namespace tessera;

namespace {

void expect_pending(const DTensor& x, const std::vector<double>& values, const std::string& what) {
  expect(is_pending(x), what + " is pending");
  expect_values(x, values, what);
}

void linear_ops(const DeviceMesh& mesh) {
  const auto p = [&] { return pending(mesh, {1, 2, 3, 4}, {2, 2}); };
  const DTensor r =
      distribute_tensor(Tensor::from<float>({2, 4, -1, 8}, {2, 2}), mesh, {Replicate()});
  const DTensor bias = full({2}, 100.0, mesh);
  const StrictMode strict;
  expect_pending(p() + r, {3, 6, 2, 12}, "a pending sum plus a replica");
  expect_pending(r - p(), {1, 2, -4, 4}, "a replica less a pending sum");
  expect_pending(p() + 5, {6, 7, 8, 9}, "a pending sum plus a scalar");
  expect_pending(p() - p() * 3, {-2, -4, -6, -8}, "two pending sums");
  expect_pending(-p() * 1000, {-1000, -2000, -3000, -4000}, "a large multiple");
  expect_pending(p() / 0.25, {4, 8, 12, 16}, "a quotient by a small scalar");
  expect_pending(p() * r, {2, 8, -3, 32}, "a pending sum times a tensor");
  expect_pending(r * p(), {2, 8, -3, 32}, "a tensor times a pending sum");
  expect_pending(p() / r, {0.5, 0.5, -3, 0.5}, "a pending sum over a tensor");
  expect_pending(matmul(p(), r), {0, 20, 2, 44}, "matmul of a pending sum");
  expect_pending(matmul(r, p()), {14, 20, 23, 30}, "matmul by a pending sum");
  expect_pending(linear(p(), r, bias), {110, 115, 122, 129}, "linear of a pending sum");
  expect_pending(einsum("ij,ij->i", {p(), r}), {10, 29}, "einsum of a pending sum");
  expect_pending(cumsum(p(), 1), {1, 3, 3, 7}, "cumsum of a pending sum");
  expect_pending(mean(transpose(p(), 0, 1), 1), {2, 3}, "the mean of a pending sum");
  expect_pending(cat({p(), r}, 0), {1, 2, 3, 4, 2, 4, -1, 8}, "cat with a replica");
  expect_error([&] { relu(p()); }, "relu of a pending sum");
  expect_error([&] { p() * p(); }, "a product of two pending sums");
  const StrictMode lifted(false);
  expect_values(relu(p() - 2), {0, 0, 1, 2}, "relu where strict mode is lifted");
}

void in_place_ops(const DeviceMesh& mesh) {
  const auto p = [&] { return pending(mesh, {1, 2}, {2}); };
  const StrictMode strict;
  DTensor total = full({2}, 10.0, mesh);
  total += p();
  expect_pending(total, {11, 12}, "a replica that a pending sum was added to");
  total -= p() * 2;
  total *= 4;
  total /= full({2}, 2.0, mesh);
  add_(total, ones({2}, mesh));
  expect_pending(total, {19, 17}, "the total after more in-place ops");
  DTensor copy = zeros({2}, mesh);
  copy_(copy, p());
  expect_pending(copy, {1, 2}, "the copy of a pending sum");
  DTensor factors = full({2}, 3.0, mesh);
  mul_(factors, p());
  expect_pending(factors, {3, 6}, "a replica multiplied by a pending sum");
}

/// A read leaves the total on every rank, so later ops need no traffic for it.
void after_a_read(const DeviceMesh& mesh) {
  const DTensor x = full({6}, 1.5, mesh, {Shard(0)});
  const StrictMode strict;
  const DTensor total = sum(x);
  expect(is_pending(total), "the sum of a cut tensor is pending");
  expect(total.item<float>() == 9, "item in strict mode");
  expect_values(total * 2 + 1, {19}, "a linear op after item");
  expect_values(sqrt(total), {3}, "sqrt after item");
  expect_values(total * total, {81}, "a square after item");
  expect_values(x / total, std::vector<double>(6, 1.5 / 9), "a division by the total after item");
  expect_values(sqrt(total * 4), {6}, "sqrt of a multiple after item");
}

/// A block of tensor parallelism whose one reduction is spelt out.
void block(const DeviceMesh& mesh) {
  const DTensor x = ones({2, 4}, mesh);
  const DTensor up = full({6, 4}, 0.5, mesh, {Shard(0)}).requires_grad();
  const DTensor down = full({4, 6}, 0.25, mesh, {Shard(1)}).requires_grad();
  DTensor y;
  {
    const StrictMode strict;
    const Trace trace;
    y = (x + 2 * linear(relu(linear(x, up)), down, ones({4}, mesh))).redistribute({Replicate()});
    expect(trace.collectives().size() == 1, "the block makes one collective");
  }
  backward(sum(y));
  expect_values(y, std::vector<double>(8, 9), "the block's output");
  expect_values(up.grad(), std::vector<double>(24, 4), "the first weight's gradient");
  expect_values(down.grad(), std::vector<double>(24, 8), "the second weight's gradient");
}

}  // namespace

int main(int argc, char** argv) {
  const auto program = [](World& world) {
    const DeviceMesh mesh(world, {-1});
    linear_ops(mesh);
    in_place_ops(mesh);
    after_a_read(mesh);
    block(mesh);
  };
  return launch(argc, argv, program, {.simulated_ranks = 3});
}
