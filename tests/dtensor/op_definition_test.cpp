#include <cmath>

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using Tensors = std::vector<DTensor>;

struct Softening {
  int dim;
  double eps;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dim", dim);
    writer.for_kernel("eps", eps);
  }
};

int& kernel_runs() {
  static int count = 0;
  return count;
}

/// x / (eps + the sum of a vector x): fused where the vector is whole, and with no gradient.
const OpDefinition<Softening>::Parts& share_parts() {
  static const OpDefinition<Softening>::Parts parts = {
      .name = "share",
      .rule = [](const Signature& call) -> Rule {
        Rule rule;
        const Rule::Factor all = rule.whole(call.shapes[0][static_cast<int>(call.attributes[0])]);
        return rule.operand({all}).result({all}, call.dtypes[0]);
      },
      .kernel =
          [](const Call& call, const Softening& a) {
            ++kernel_runs();
            std::vector<double> values = call[0].to_vector<double>();
            double total = a.eps;
            for (const double value : values) total += value;
            for (double& value : values) value /= total;
            return Tensor::from(values);
          },
      .composition = [](const Tensors& x,
                        const Softening& a) { return Tensors{x[0] / (sum(x[0], a.dim) + a.eps)}; },
  };
  return parts;
}

TEST_CASE(
    "a user's pointwise op broadcasts and promotes, on every layout and to the second order") {
  static const OpDefinition<> product({
      .name = "own_product",
      .rule = Rule::pointwise,
      .kernel =
          [](const Call& call, NoAttributes) {
            std::vector<double> a = call[0].expand(call.shape()).to_vector<double>();
            const std::vector<double> b = call[1].expand(call.shape()).to_vector<double>();
            for (size_t i = 0; i < a.size(); ++i) a[i] *= b[i];
            return Tensor::from(a, call.shape()).to(call.dtype());
          },
      .gradient = [](const OpBackward& backward, NoAttributes) -> Gradients {
        return {backward.grad() * backward.operand(1), backward.grad() * backward.operand(0)};
      },
  });
  const auto function = [](const Tensors& x) { return product.apply(x); };
  const RuleReport report = check_rule(
      function, {iota({3, 1}, DType::float64), iota({5}, DType::float64)}, {.second_order = true});
  CHECK_MESSAGE(report.passed(), to_string(report));
  simulate(3, [](World& world) {
    const DeviceMesh mesh(world, {3});
    const DTensor column = distribute_tensor(iota({2, 1}, DType::int64), mesh, {Shard(0)});
    const DTensor y = product({column, distribute_tensor(iota({3}), mesh, {Replicate()})});
    CHECK(y.dtype() == DType::float32);
    CHECK_EQ(y.to_vector<float>(), std::vector<float>{0, 0, 0, 0, 1, 2});
    CHECK_ERROR(product({y, ones({4}, mesh)}), "own_product", "[4]");
  });
}

TEST_CASE(
    "an op's composition runs for a cut that its kernel cannot take, and to be differentiated") {
  const OpDefinition<Softening> share(share_parts());
  simulate(2, [&](World& world) {
    const DeviceMesh mesh(world, {2});
    const auto uses_kernel = [&](const DTensor& x, double eps) {
      const int before = kernel_runs();
      const DTensor y = share({x}, {0, eps});
      const bool ran = kernel_runs() > before;
      CHECK_EQ(y.to_vector<double>(), std::vector<double>(3, 1 / (3 + eps)));
      return ran;
    };
    const TensorOptions wide = {.dtype = DType::float64};
    // One plan serves both values of eps.
    CHECK(uses_kernel(ones({3}, mesh, {}, wide), 1));
    CHECK(uses_kernel(ones({3}, mesh, {}, wide), 5));
    mesh.communicator().barrier().wait();
    CHECK_FALSE(uses_kernel(ones({3}, mesh, {Shard(0)}, wide), 1));
    CHECK_FALSE(uses_kernel(ones({3}, mesh, {}, wide).requires_grad(), 1));
    CHECK_EQ(share({ones({3}, DeviceMesh(world, {2}, {.device = Device::meta}))}, {0, 1}).shape(),
             Shape{3});
  });
  const RuleReport report = check_rule(
      [&](const Tensors& in) {
        return share.apply(in, {0, 0.5});
      },
      {Tensor::from<double>({1, 2, 4})}, {.second_order = true});
  CHECK_MESSAGE(report.passed(), to_string(report));
}

TEST_CASE("a composition that does not give the rule's shapes is refused") {
  OpDefinition<Softening>::Parts parts = share_parts();
  parts.composition = [](const Tensors& x, const Softening&) {
    return Tensors{unsqueeze(x[0], 1)};
  };
  const OpDefinition<Softening> share(parts);
  simulate(2, [&](World& world) {
    const DTensor x = ones({3}, DeviceMesh(world, {2}), {Shard(0)});
    CHECK_ERROR(share({x}, {0, 1}), "share", "float32[3, 1]", "float32[3]");
  });
}

TEST_CASE("an op saves what its uses list, and reading anything else is an error") {
  OpDefinition<Softening>::Parts parts = share_parts();
  parts.gradient = [](const OpBackward& backward, const Softening&) {
    return Gradients{backward.operand(0)};
  };
  parts.uses = {{.results = {0}}};
  const OpDefinition<Softening> share(parts);
  simulate(1, [&](World& world) {
    const DTensor x =
        ones({3}, DeviceMesh(world, {1}), {}, {.dtype = DType::float64}).requires_grad();
    CHECK_ERROR(backward(sum(share({x}, {0, 1}))), "share", "operand 0", "uses");
    CHECK_ERROR(OpDefinition<>({.name = "hollow"})({x}), "hollow", "a rule and a kernel");
  });
}

}  // namespace
}  // namespace tessera::testing
