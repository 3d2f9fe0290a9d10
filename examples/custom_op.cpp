// An op of one's own: the squared length of each row, times a factor. It is told nothing of meshes,
// runs on any layout, has a gradient, and is checked by machine.

#include <iostream>

#include <tessera/tessera.h>

using namespace tessera;

namespace {

/// The op's arguments other than tensors.
struct Scaling {
  double factor;

  void describe(AttributeWriter& writer) const { writer.for_kernel("factor", factor); }
};

/// [row, column] -> [row]. Where the columns are cut, the ranks' results are terms of a sum.
/// Squaring is not linear, so the rule lets no pending sum through.
Rule rule(const Signature& call) {
  const Shape& shape = call.shapes[0];
  if (shape.size() != 2) {
    throw Error("squared_length: the shape " + to_string(shape) + " is not [rows, columns]");
  }
  Rule rule;
  const Rule::Factor row = rule.free(shape[0]);
  const Rule::Factor column = rule.reduced(shape[1]);
  return rule.operand({row, column}).result({row}, call.dtypes[0]);
}

/// Sees only this rank's shard, which may be empty.
Tensor kernel(const Call& call, const Scaling& scaling) {
  const std::vector<double> values = call[0].to_vector<double>();
  const int64_t columns = call[0].size(1);
  std::vector<double> lengths(call[0].size(0));
  for (size_t i = 0; i < values.size(); ++i)
    lengths[i / columns] += scaling.factor * values[i] * values[i];
  return Tensor::from(lengths).to(call.dtype());
}

/// In DTensor ops, and so right on every layout.
Gradients gradient(const OpBackward& backward, const Scaling& scaling) {
  return {2 * scaling.factor * backward.operand(0) * unsqueeze(backward.grad(), 1)};
}

const OpDefinition<Scaling> squared_length({.name = "squared_length",
                                            .rule = rule,
                                            .kernel = kernel,
                                            .gradient = gradient,
                                            .uses = {{.operands = {0}}}});

}  // namespace

int main() {
  const Tensor matrix = Tensor::from<float>({1, 2, 2, 0, -3, 4}, {2, 3});

  simulate(4, [&](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const DTensor x = distribute_tensor(matrix, mesh, {Shard(0), Shard(1)}).requires_grad();
    const DTensor lengths = squared_length({x}, {.factor = 0.5});
    backward(sum(lengths));
    // Printing gathers, so every rank makes the text.
    const std::string text = to_string(lengths) + "\n" + to_string(x.grad());
    if (world.rank() == 0) std::cout << text << '\n';
  });

  const RuleReport report = check_rule(
      [](const std::vector<DTensor>& inputs) { return squared_length.apply(inputs, {0.5}); },
      {matrix}, {.second_order = true});
  std::cout << to_string(report) << '\n';
  return report.passed() ? 0 : 1;
}
