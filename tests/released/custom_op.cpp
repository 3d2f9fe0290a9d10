// Ops of a user's own: through CustomOp, through Op, Call and record, and as a custom function.

#include "expect.h"

using namespace tessera;

namespace {

Rule length_rule(const Signature& call) {
  Rule rule;
  const Rule::Factor row = rule.free(call.shapes[0][0]);
  const Rule::Factor column = rule.reduced(call.shapes[0][1]);
  return rule.operand({row, column}).result({row}, call.dtypes[0]);
}

std::vector<Tensor> length_kernel(const Call& call, const Attributes& /*attributes*/) {
  const std::vector<double> values = call[0].to_vector<double>();
  std::vector<double> lengths(call[0].size(0));
  for (size_t i = 0; i < values.size(); ++i) lengths[i / call[0].size(1)] += values[i] * values[i];
  return {Tensor::from(lengths).to(call.dtype())};
}

Gradients length_gradient(const CustomBackward& backward) {
  return {2 * backward.operands[0] * unsqueeze(backward.grad(), 1)};
}

const CustomOp squared_length({"squared_length", length_rule, length_kernel, length_gradient});

Rule pair_rule(const Signature& call) {
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  return rule.operand(term).operand(term).result(term, call.dtypes[0]);
}

template <class Function>
Tensor of_pairs(const Call& call, const Function& function) {
  std::vector<double> a = call[0].to_vector<double>();
  const std::vector<double> b = call[1].to_vector<double>();
  for (size_t i = 0; i < a.size(); ++i) a[i] = function(a[i], b[i]);
  return Tensor::from(a, call.shape()).to(call.dtype());
}

/// factor * a + b is linear in both together. The factor is its attribute.
const CustomOp scaled_sum({
    .name = "scaled_sum",
    .rule = [](const Signature& call) -> Rule {
      return pair_rule(call).linear_in({0, 1});
    },
    .kernel = [](const Call& call, const Attributes& attributes) -> std::vector<Tensor> {
      const auto factor = static_cast<double>(attributes[0]);
      return {of_pairs(call, [factor](double a, double b) { return factor * a + b; })};
    },
    .gradient = [](const CustomBackward& backward) -> Gradients {
      return {backward.attributes[0] * backward.grad(), backward.grad()};
    },
});

/// a * b is linear in one at a time.
const Op kProduct("own_product", [](const Signature& call) -> Rule {
  return pair_rule(call).linear_in({0}).linear_in({1});
});

DTensor own_product(const DTensor& a, const DTensor& b) {
  const Call call(kProduct, {a, b});
  DTensor y = call.wrap(call.device() == Device::meta
                            ? call.empty()
                            : of_pairs(call, [](double p, double q) { return p * q; }));
  if (should_record({a, b})) {
    record("own_product", {y}, {a, b},
           [left = SavedTensor(a), right = SavedTensor(b)](const Backward& backward) {
             return Gradients{backward.needs[0] ? backward.grad() * right.get() : DTensor(),
                              backward.needs[1] ? backward.grad() * left.get() : DTensor()};
           });
  }
  return y;
}

void on_cuts(const DeviceMesh& mesh) {
  const Tensor matrix = Tensor::from<float>({1, 2, 2, 0, -3, 4}, {2, 3});
  for (const Placements& placements : {Placements{Shard(0)}, Placements{Shard(1)}}) {
    const DTensor x = distribute_tensor(matrix, mesh, placements).requires_grad();
    const DTensor lengths = squared_length({x});
    backward(sum(lengths) + sum(own_product(x, full_like(x, 3))) + sum(scaled_sum({x, x}, {4})));
    expect_values(lengths, {9, 25}, "squared_length");
    expect_values(x.grad(), {10, 12, 12, 8, 2, 16}, "the gradient of three ops");
  }

  const DTensor x = distribute_tensor(matrix, mesh, {Shard(1)}).requires_grad();
  const std::vector<DTensor> rounded = custom_function(
      "straight_through", {x},
      [](const std::vector<DTensor>& inputs) { return std::vector{floor(inputs[0] / 2)}; },
      [](const CustomBackward& backward) { return backward.grads; });
  backward(sum(rounded[0]));
  expect_values(rounded[0], {0, 1, 1, 0, -2, 2}, "a custom function");
  expect_values(x.grad(), {1, 1, 1, 1, 1, 1}, "its gradient");
}

void on_pending_sums(const DeviceMesh& mesh) {
  const DTensor p = pending(mesh, {1, -2, 3}, {3});
  const DTensor q = pending(mesh, {4, 5, 6}, {3});
  const DTensor tens = full({3}, 10.0, mesh);
  Trace trace;
  const DTensor both = scaled_sum({p, q}, {100});
  const DTensor with_replica = scaled_sum({p, tens}, {100});
  const DTensor left = own_product(p, tens);
  const DTensor right = own_product(tens, q);
  expect(trace.collectives().empty(), "linear_in lets pending sums pass without traffic");
  for (const DTensor& y : {both, with_replica, left, right}) {
    expect(is_pending(y), "linear_in leaves the result pending");
  }
  expect_values(both, {104, -195, 306}, "scaled_sum of two pending sums");
  expect_values(with_replica, {110, -190, 310}, "scaled_sum with a replica");
  expect_values(left, {10, -20, 30}, "own_product of a pending sum");
  expect_values(right, {40, 50, 60}, "own_product by a pending sum");
  expect_values(own_product(p, q), {4, -10, 18}, "own_product of two pending sums");
  expect_values(squared_length({unsqueeze(p, 0)}), {14}, "an op that is not linear");
}

void check_rules() {
  const Tensor a = Tensor::from<float>({1, 2, 2, 0, -3, 4}, {2, 3});
  const Tensor b = Tensor::from<float>({5, -1, 3, 2, 1, -2}, {2, 3});
  const RuleReport length =
      check_rule([](const std::vector<DTensor>& in) { return squared_length.apply(in); }, {a});
  expect(length.passed(), to_string(length));
  const RuleReport product = check_rule(
      [](const std::vector<DTensor>& in) { return std::vector{own_product(in[0], in[1])}; },
      {a, b});
  expect(product.passed(), to_string(product));
}

}  // namespace

int main(int argc, char** argv) {
  if (!find_launcher()) check_rules();
  const auto program = [](World& world) {
    const DeviceMesh mesh(world, {-1});
    on_cuts(mesh);
    on_pending_sums(mesh);
  };
  return launch(argc, argv, program, {.simulated_ranks = 3});
}
