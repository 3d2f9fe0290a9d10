// Gradients of gradients. The rule checker takes each op through the second order; here are whole
// programs, and what must be refused.

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using Tensors = std::vector<DTensor>;
using Values = std::vector<double>;
constexpr TensorOptions kWide = {.dtype = DType::float64};

DTensor slope(const DTensor& y, const DTensor& x) {
  return grad(sum(y), {x}, {.create_graph = true})[0];
}

/// sin(1), sin(2), ... times `scale`, which any library can make alike.
DTensor wave(const Shape& shape, double scale, const DeviceMesh& mesh, const char* placements) {
  const DTensor values = sin(arange(numel(shape), mesh, {}, kWide) + 1) * scale;
  return reshape(values, shape).redistribute(parse_placements(placements)).requires_grad();
}

RANKS_TEST("a gradient penalty on dp=2,tp=3 has PyTorch's value and gradients") {
  on_ranks({6}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 3}});
    const DTensor x = wave({5, 4}, 1, mesh, "S0,R");
    const DTensor up = wave({7, 4}, 0.7, mesh, "R,S0");
    const DTensor gain = wave({7}, 1.5, mesh, "R,S0");
    const DTensor down = wave({2, 7}, 0.5, mesh, "R,S1");
    const DTensor score = logsumexp(linear(gelu(layer_norm(linear(x, up), gain)), down), 1);
    const DTensor penalty = mean(square(vector_norm(slope(score, x), 1) - 1));
    backward(penalty);
    CHECK(up.grad().layout() == up.layout());
    const Tensor found = stack({penalty, sum(up.grad() * up), vector_norm(up.grad()),
                                vector_norm(gain.grad()), vector_norm(down.grad())})
                             .full_tensor()
                             .local();
    CHECK_LT(distance(found, Tensor::from<double>({0.42255332422705516, -5.354970678397852e-06,
                                                   0.2739546316667415, 0.3945339211003627,
                                                   0.5747235305077467})),
             1e-9);
  });
}

RANKS_TEST("gradients can be taken again and again, through redistributions and local values") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const DTensor x = arange(1., 5., 1., mesh, {Shard(0)}, kWide).requires_grad();
    const auto cube = [](const Tensors& in) { return Tensors{in[0] * in[0] * in[0]}; };
    const DTensor moved = x.redistribute({Partial()}).redistribute({Shard(0, Split::zigzag())});
    DTensor y =
        local_map(cube, {moved}, {.results = {moved.placements()}, .result_shapes = {{4}}})[0] * x;
    for (const Values& wanted : {Values{4, 32, 108, 256}, {12, 48, 108, 192}, {24, 48, 72, 96}}) {
      y = slope(y, x);
      CHECK_EQ(y.to_vector<double>(), wanted);
    }
    // Each rank uses w with its own data, so the gradients of both orders are sums over the ranks.
    const DTensor w = full({}, 2., mesh, {}, kWide).requires_grad();
    const DTensor own = w.to_local({Partial()});
    const DTensor z = from_local(sum(x.to_local()) * own * own * own, mesh, {Partial()});
    CHECK_EQ(slope(slope(z, w), w).item<double>(), 120);
  });
}

RANKS_TEST("attention's second gradient is that of its definition, by every method and mask") {
  using enum AttentionMethod;
  on_ranks({1, 4}, [](World& world) {
    const DeviceMesh mesh(world, {{"cp", -1}});
    const Tensors in = {wave({2, 4, 5, 3}, 1, mesh, "Z2"), wave({2, 2, 7, 3}, 0.9, mesh, "S2"),
                        wave({2, 2, 7, 2}, 2, mesh, "S2")};
    const DTensor key = arange(7, mesh);
    const DTensor documents = expand(floor_divide(key, 4), {2, 7});
    // The first query of the second document sees nothing.
    const DTensor key_mask = expand(key != 4, {2, 7});
    const DTensor gap = unsqueeze(arange(5, mesh) + 2, 1) - key;
    const DTensor seen =
        logical_and(logical_and(gap >= 0, gap < 3),
                    logical_and(floor_divide(gap + key, 4) == floor_divide(key, 4), key != 4));
    const auto penalty_gradients = [&](const DTensor& y) {
      const Tensors first = grad(sum(sin(y)), in, {.create_graph = true});
      return grad(sum(square(first[0])) + sum(sin(first[1])) + sum(square(first[2])), in);
    };
    manual_seed(5);
    const DTensor scores = matmul(in[0], transpose(repeat_interleave(in[1], 2, 1), 2, 3)) * 0.5;
    const DTensor weights = where(seen, softmax(where(seen, scores, -1e300), -1), 0);
    const Tensors wanted =
        penalty_gradients(matmul(dropout(weights, 0.25), repeat_interleave(in[2], 2, 1)));
    for (const AttentionMethod method : {ring, all_gather, ulysses, gather_queries}) {
      manual_seed(5);
      const Tensors found = penalty_gradients(
          attention(in[0], in[1], in[2], {true, 3, documents, key_mask, 0.5, 0.25, method}));
      for (int i = 0; i < 3; ++i)
        CHECK_MESSAGE(allclose(found[i], wanted[i], {1e-9, 1e-9}), to_string(method));
    }
  });
}

RANKS_TEST("second gradients pass through recomputation and full sharding") {
  on_ranks({4}, [](World& world) {
    const auto gradient = [](const DeviceMesh& mesh, bool sharded) {
      const nn::Linear layer(3, 5);
      if (sharded) nn::fully_shard(layer, mesh["dp"]);
      manual_seed(2);
      nn::initialize(layer, mesh);
      const DTensor x = randn({6, 3}, mesh, {Shard(0)}).requires_grad();
      const auto block = [&](const Tensors& in) { return silu(dropout(layer(in[0]), 0.2)); };
      backward(sum(square(slope(sharded ? recompute(block, {x}) : block({x}), x))));
      return layer.weight.stored().grad().full_tensor().local();
    };
    const DeviceMesh mesh(world, {{"dp", 4}});
    CHECK_LT(distance(gradient(mesh, true), gradient(mesh.local(), false)), 1e-5);
  });
}

Rule same_shape(const Signature& call) {
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  return rule.operand(term).result(term, call.dtypes[0]);
}

std::vector<Tensor> squares(const Call& call, const Attributes& /*attributes*/) {
  Values values = call[0].to_vector<double>();
  for (double& value : values) value *= value;
  return {Tensor::from(values, call.shape())};
}

TEST_CASE("a gradient that cannot be differentiated throws, and never counts as a constant") {
  const CustomGradient in_ops = [](const CustomBackward& b) {
    return Gradients{2 * b.operands[0] * b.grad()};
  };
  const CustomGradient from_raw_data = [](const CustomBackward& b) {
    const DTensor& x = b.operands[0];
    return Gradients{2 * from_local(x.detach().local(), x.mesh(), x.placements()) * b.grad()};
  };
  const CustomOp good({"good", same_shape, squares, in_ops});
  const CustomOp raw({"raw", same_shape, squares, from_raw_data});
  simulate(1, [&](World& world) {
    const DTensor x = full({2}, 3., DeviceMesh(world, {1}), {}, kWide).requires_grad();
    CHECK_EQ(slope(slope(good({x}), x), x).to_vector<double>(), Values{2, 2});

    const DTensor by_hand = square(x.detach());
    record("by_hand", {by_hand}, {x}, [saved = SavedTensor(x)](const Backward& b) {
      return Gradients{2 * saved.get() * b.grad()};
    });
    const DTensor function = custom_function(
        "function", {x}, [](const Tensors& in) { return Tensors{square(in[0])}; }, in_ops)[0];
    for (const auto& [y, name] :
         {std::pair{raw({x}), "raw"}, {by_hand, "by_hand"}, {function, "function"}}) {
      const DTensor first = slope(y, x);
      CHECK_EQ(first.to_vector<double>(), Values{6, 6});
      const char* const op = name;
      CHECK_ERROR(slope(first + x, x), op, "cannot be differentiated", "OpDefinition");
    }
    CHECK_ERROR(slope(slope(slope(prod(x), x), x), x), "prod", "cannot be differentiated");
    CHECK_ERROR(backward(sum(x), {.create_graph = true}), "backward", "use grad");
  });
}

TEST_CASE("the rule checker finds a gradient whose own gradient is wrong") {
  const CustomOp op({"detaches", same_shape, squares, [](const CustomBackward& b) {
                       return Gradients{2 * b.operands[0].detach() * b.grad()};
                     }});
  const auto check = [&](bool second_order) {
    return check_rule([&](const Tensors& in) { return op.apply(in); },
                      {Tensor::from<double>({1, -2, 3})},
                      {.meshes = {{2}}, .second_order = second_order});
  };
  CHECK(check(false).passed());
  CHECK_NE(to_string(check(true)).find("in the second order"), std::string::npos);
}

}  // namespace
}  // namespace tessera::testing
