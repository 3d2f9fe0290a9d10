// The expected values are those of PyTorch 2.13.0 on one device.

#include <algorithm>
#include <cmath>
#include <limits>

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using enum DType;
using tensor_literals::tensor;
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr Reduction none = Reduction::none;

/// They are cut along their last dims.
struct MathOperands {
  DTensor make(DType dtype, const Shape& shape, const std::vector<double>& values) const {
    return distribute_tensor(Tensor::from(values, shape).to(dtype), mesh,
                             {shape.empty() ? Placement() : Shard(-1)});
  }

  DeviceMesh mesh;
  DTensor a = make(float32, {2, 3}, {0.5, -1.5, 2, 3, -0.25, 2});
  DTensor b = make(float32, {3}, {2, -1, 0.5});
  DTensor e = make(float32, {6}, {kNaN, -kInf, kInf, 0, 1, -1});
  DTensor o = make(float32, {5}, {1, kNaN, -kInf, 1, kNaN});
  DTensor l = make(float32, {5}, {-kInf, -kInf, 1000, -1000, 1000});
  DTensor z = make(float32, {5}, {2, 0, 3, 0, 4});
  DTensor r = make(float32, {5}, {-2.5, -0.5, 1.5, 2.5, 2.7});
  DTensor p = make(float32, {2, 3}, {0.25, 0, 0.75, 0.5, 0.25, 0.25});
  DTensor d = make(float64, {4}, {1e-300, 0.5, -0.7, 1 - 1e-15});
  DTensor h = make(float16, {3}, {0.1, 300, -2.7});
  DTensor s = make(float32, {}, {1.5});
  DTensor v = make(float32, {0, 2}, {});
  DTensor n = make(int64, {4}, {7, -7, 0, 7});
  DTensor t = make(int64, {2}, {2, 0});
  DTensor u = make(uint8, {3}, {200, 100, 3});
  DTensor m = make(boolean, {3}, {1, 0, 1});
};
#define OPERANDS(given) const auto& [mesh, a, b, e, o, l, z, r, p, d, h, s, v, n, t, u, m] = given

void check_math(void (*checks)(const MathOperands&)) {
  on_ranks({1, 4}, [&](World& world) { checks({DeviceMesh(world, {-1})}); });
}

/// Each element is measured against its own size, so that small ones count too.
void check_elements(const char* text, const DTensor& found, DType dtype, const Shape& shape,
                    const std::vector<double>& values) {
  const double tolerance = dtype == float64 ? 1e-14 : dtype == float32 ? 2e-6 : 1e-3;
  const auto is_close = [&](double x, double wanted) {
    return std::isfinite(wanted) ? std::abs(x - wanted) <= tolerance * std::abs(wanted)
                                 : x == wanted || (std::isnan(x) && std::isnan(wanted));
  };
  const bool fits = found.dtype() == dtype && found.shape() == shape &&
                    std::ranges::equal(found.to_vector<double>(), values, is_close);
  const std::string shown = to_string(found);
  CHECK_MESSAGE(fits, std::string(text), " is ", shown);
}
#define GIVES(expression, ...) check_elements(#expression, expression, __VA_ARGS__)

/// The gradient of the sum of `function`, taken `order` times.
DTensor derivative(const DTensor& at, int order,
                   const std::function<DTensor(const DTensor&)>& function) {
  const DTensor x = clone(at).requires_grad();
  DTensor y = function(x);
  for (; order > 0; --order) y = grad(sum(y), {x}, {.create_graph = true})[0];
  return y;
}
#define SLOPE(at, ...) derivative(at, 1, [&](const DTensor& x) { return __VA_ARGS__; })
#define CURVATURE(at, ...) derivative(at, 2, [&](const DTensor& x) { return __VA_ARGS__; })

RANKS_TEST("PyTorch's values: the rarer functions") {
  check_math([](const MathOperands& given) {
    OPERANDS(given);
    GIVES((tan(e)), float32, {6}, {kNaN, kNaN, kNaN, 0, 1.557408, -1.557408});
    GIVES((asin(e)), float32, {6}, {kNaN, kNaN, kNaN, 0, 1.570796, -1.570796});
    GIVES((acos(e)), float32, {6}, {kNaN, kNaN, kNaN, 1.570796, 0, 3.141593});
    GIVES((atan(e)), float32, {6}, {kNaN, -1.570796, 1.570796, 0, 0.7853982, -0.7853982});
    GIVES((sinh(e)), float32, {6}, {kNaN, -kInf, kInf, 0, 1.175201, -1.175201});
    GIVES((cosh(e)), float32, {6}, {kNaN, kInf, kInf, 1, 1.543081, 1.543081});
    GIVES((asinh(e)), float32, {6}, {kNaN, -kInf, kInf, 0, 0.8813736, -0.8813736});
    GIVES((acosh(e)), float32, {6}, {kNaN, kNaN, kInf, kNaN, 0, kNaN});
    GIVES((atanh(e)), float32, {6}, {kNaN, kNaN, kNaN, 0, kInf, -kInf});
    GIVES((exp2(e)), float32, {6}, {kNaN, 0, kInf, 1, 2, 0.5});
    GIVES((log2(e)), float32, {6}, {kNaN, kNaN, kInf, -kInf, 0, kNaN});
    GIVES((log10(e)), float32, {6}, {kNaN, kNaN, kInf, -kInf, 0, kNaN});
    GIVES((erfc(e)), float32, {6}, {kNaN, 2, 0, 1, 0.1572992, 1.842701});
    GIVES((erfinv(e)), float32, {6}, {kNaN, kNaN, kNaN, 0, kInf, -kInf});
    GIVES((lgamma(e)), float32, {6}, {kNaN, kInf, kInf, kInf, 0, kInf});
    GIVES((isinf(e)), boolean, {6}, {0, 1, 1, 0, 0, 0});
    GIVES((nan_to_num(e)), float32, {6}, {0, -3.40282347e+38, 3.40282347e+38, 0, 1, -1});
    GIVES((lgamma(r)), float32, {5}, {-0.05624372, 1.265512, -0.1207822, 0.2846829, 0.4348206});
    GIVES((ceil(r)), float32, {5}, {-2, -0, 2, 3, 3});
    GIVES((round(r)), float32, {5}, {-2, -0, 2, 2, 3});
    GIVES((trunc(r)), float32, {5}, {-2, -0, 1, 2, 2});
    GIVES((round(n)), int64, {4}, {7, -7, 0, 7});
    GIVES((exp2(n)), float32, {4}, {128, 0.0078125, 1, 128});
    GIVES((cosh(h)), float16, {3}, {1.004883, kInf, 7.46875});
    GIVES((nan_to_num(h * 300)), float16, {3}, {30, 65504, -810});
    GIVES((isinf(u)), boolean, {3}, {0, 0, 0});
    GIVES((tan(v)), float32, {0, 2}, {});
    GIVES((atan2(a, b)), float32, {2, 3},
          {0.2449787, -2.158799, 1.325818, 0.9827937, -2.896614, 1.325818});
    GIVES((atan2(n, n)), float32, {4}, {0.7853982, -2.356194, 0, 0.7853982});
    GIVES((logaddexp(e, e)), float32, {6}, {kNaN, -kInf, kInf, 0.6931472, 1.693147, -0.3068528});
    GIVES((logaddexp(l, o)), float32, {5}, {1, kNaN, 1000, 1, kNaN});
    GIVES((hypot(l, o)), float32, {5}, {kInf, kInf, kInf, 1000, kNaN});
    GIVES((erfinv(d)), float64, {4},
          {8.8622692545275799e-301, 0.47693627620446988, -0.73286907795921674, 5.6759157397447133});
    GIVES((SLOPE(r, lgamma(x))), float32, {5},
          {1.103157, 0.03648992, 0.03648992, 0.7031568, 0.7967831});
    GIVES((CURVATURE(r, lgamma(x))), float32, {5},
          {9.539248, 8.934802, 0.9348022, 0.4903578, 0.4472121});
    GIVES((SLOPE(z, atan2(x, x * x))), float32, {5}, {-0.2, 0, -0.1, 0, -0.05882353});
  });
}

RANKS_TEST("PyTorch's values: activations and bits") {
  check_math([](const MathOperands& given) {
    OPERANDS(given);
    GIVES((leaky_relu(e)), float32, {6}, {kNaN, -kInf, kInf, 0, 1, -0.01});
    GIVES((elu(e)), float32, {6}, {kNaN, -1, kInf, 0, 1, -0.6321205});
    GIVES((softplus(e)), float32, {6}, {kNaN, 0, kInf, 0.6931472, 1.313262, 0.3132617});
    GIVES((mish(e)), float32, {6}, {kNaN, kNaN, kInf, 0, 0.8650984, -0.3034014});
    GIVES((logsigmoid(e)), float32, {6}, {kNaN, -kInf, 0, -0.6931472, -0.3132617, -1.313262});
    GIVES((elu(h, 2)), float16, {3}, {0.09997559, 300, -1.865234});
    GIVES((logsigmoid(l)), float32, {5}, {-kInf, -kInf, 0, -1000, 0});
    GIVES((softplus(a, {2, 3})), float32, {2, 3}, {0.6566308, 0.02429368, 2, 3, 0.2370385, 2});
    GIVES((SLOPE(z, leaky_relu(x))), float32, {5}, {1, 0.01, 1, 0.01, 1});
    GIVES((SLOPE(l, elu(x, 2))), float32, {5}, {0, 0, 1, 0, 1});
    GIVES((SLOPE(l, softplus(x))), float32, {5}, {0, 0, 1, 0, 1});
    GIVES((n & 6), int64, {4}, {6, 0, 0, 6});
    GIVES((n | -2), int64, {4}, {-1, -1, -2, -1});
    GIVES((u ^ m), uint8, {3}, {201, 100, 2});
    GIVES((~n), int64, {4}, {-8, 6, -1, -8});
    GIVES((~u), uint8, {3}, {55, 155, 252});
    GIVES((~m), boolean, {3}, {0, 1, 0});
    GIVES((m & (b < 1)), boolean, {3}, {0, 0, 1});
    GIVES((m | (b < 0)), boolean, {3}, {1, 1, 1});
    GIVES((m ^ (b < 1)), boolean, {3}, {1, 1, 0});
    GIVES((logical_xor(o, z)), boolean, {5}, {0, 1, 0, 1, 0});
  });
}

RANKS_TEST("PyTorch's values: scans and statistics") {
  check_math([](const MathOperands& given) {
    OPERANDS(given);
    GIVES((cumprod(a, 1)), float32, {2, 3}, {0.5, -0.75, -1.5, 3, -0.75, -1.5});
    GIVES((cumprod(u, 0)), int64, {3}, {200, 20000, 60000});
    GIVES((cumprod(s, 0)), float32, {}, {1.5});
    GIVES((cumprod(v, 0)), float32, {0, 2}, {});
    GIVES((logcumsumexp(l, 0)), float32, {5}, {-kInf, -kInf, 1000, 1000, 1000.693});
    GIVES((logcumsumexp(o, 0)), float32, {5}, {1, kNaN, kNaN, kNaN, kNaN});
    GIVES((cummax(o, 0).values), float32, {5}, {1, kNaN, kNaN, kNaN, kNaN});
    GIVES((cummax(o, 0).indices), int64, {5}, {0, 1, 1, 1, 4});
    GIVES((cummax(n, 0).indices), int64, {4}, {0, 0, 0, 3});
    GIVES((cummin(u, 0).values), uint8, {3}, {200, 100, 3});
    GIVES((cummin(m, 0).indices), int64, {3}, {0, 1, 1});
    GIVES((cummax(s, 0).indices), int64, {}, {0});
    GIVES((diff(a)), float32, {2, 2}, {-2, 3.5, -3.25, 2.25});
    GIVES((diff(n, 2)), int64, {2}, {21, 0});
    GIVES((diff(a, 5, 0)), float32, {0, 3}, {});
    GIVES((diff(m)), boolean, {2}, {1, 1});
    GIVES((median(a)), float32, {}, {0.5});
    GIVES((median(v)), float32, {}, {kNaN});
    GIVES((median(o, 0).values), float32, {}, {kNaN});
    GIVES((median(o, 0).indices), int64, {}, {1});
    GIVES((median(n, 0).values), int64, {}, {0});
    GIVES((median(a, 0).indices), int64, {3}, {0, 0, 0});
    GIVES((outer(t, b)), float32, {2, 3}, {4, -2, 1, 0, -0, 0});
    GIVES((max(a)), float32, {}, {3});
    GIVES((min(n)), int64, {}, {-7});
    GIVES((max(a, b)), float32, {2, 3}, {2, -1, 2, 3, -0.25, 2});
    GIVES((clamp(n, 0, 1)), int64, {4}, {1, 0, 0, 1});
    GIVES((split(n, 3)[1]), int64, {1}, {7});
    GIVES((unbind(a, 1)[2]), float32, {2}, {2, 2});
    GIVES((movedim(a, 0, -1)), float32, {3, 2}, {0.5, 3, -1.5, -0.25, 2, 2});
    GIVES((SLOPE(z, cumprod(x, 0))), float32, {5}, {1, 8, 0, 0, 0});
    GIVES((CURVATURE(z, cumprod(x, 0))), float32, {5}, {4, 36, 2, 30, 0});
    GIVES((SLOPE(b, logcumsumexp(x, 0))), float32, {3}, {2.738171, 0.08653845, 0.1752904});
    GIVES((SLOPE(z * 0, median(x))), float32, {5}, {0.2, 0.2, 0.2, 0.2, 0.2});
    GIVES((clamp(b, {}, 1)), float32, {3}, {1, -1, 0.5});
    GIVES((split(n, {4})[0]), int64, {4}, {7, -7, 0, 7});
    GIVES((meshgrid({t, n}, {"xy"})[0]), int64, {4, 2}, {2, 0, 2, 0, 2, 0, 2, 0});
    GIVES((meshgrid({s, b})[1]), float32, {1, 3}, {2, -1, 0.5});
    GIVES((normalize(a)), float32, {2, 3},
          {0.1961161, -0.5883484, 0.7844645, 0.8300574, -0.06917145, 0.5533716});
    GIVES((normalize(p * 0)), float32, {2, 3}, {0, 0, 0, 0, 0, 0});
    GIVES((normalize(a, {1, 0})), float32, {2, 3},
          {0.1428571, -0.8571429, 0.5, 0.8571429, -0.1428571, 0.5});
    GIVES((cosine_similarity(a, b)), float32, {2}, {0.5991446, 0.8754779});
    GIVES((cosine_similarity(a, s, {0})), float32, {3}, {0.8137335, -0.8137335, 1});
    GIVES((cosine_similarity(a, p * 0)), float32, {2}, {0, 0});
  });
}

RANKS_TEST("PyTorch's values: losses and factories") {
  check_math([](const MathOperands& given) {
    OPERANDS(given);
    GIVES((l1_loss(a, p)), float32, {}, {1.291667});
    GIVES((huber_loss(e, e * 0.25, {none, 0.5})), float32, {6}, {kNaN, kNaN, kNaN, 0, 0.25, 0.25});
    GIVES((huber_loss(l, z, {none})), float32, {5}, {kInf, kInf, 996.5, 999.5, 995.5});
    GIVES((SLOPE(l, huber_loss(x, z))), float32, {5}, {-0.2, -0.2, 0.2, -0.2, 0.2});
    GIVES((kl_div(a, p, {none})), float32, {2, 3},
          {-0.4715736, 0, -1.715762, -1.846574, -0.2840736, -0.8465736});
    GIVES((kl_div(a, p, {Reduction::batchmean, true})), float32, {}, {-3.597046});
    GIVES((nll_loss(a, t, {abs(b)})), float32, {}, {-2.8});
    GIVES((nll_loss(a, t, {{}, 0, none})), float32, {2}, {-2, 0});
    GIVES((nll_loss(a, t * 0, {{}, 0})), float32, {}, {kNaN});
    GIVES((cross_entropy(a, p)), float32, {}, {1.002258});
    GIVES((cross_entropy(a, p, {abs(b), -100, 0.25})), float32, {}, {1.392615});
    GIVES((cross_entropy(b, abs(b))), float32, {}, {4.59459});
    GIVES((linspace(-1, 2, 5, mesh, {Shard(0)})), float32, {5}, {-1, -0.25, 0.5, 1.25, 2});
    GIVES((linspace(3, 9, 1, mesh)), float32, {1}, {3});
    GIVES((linspace(0, 1, 0, mesh)), float32, {0}, {});
    GIVES((linspace(0, 10, 4, mesh, {}, {int32})), int32, {4}, {0, 3, 6, 10});
    GIVES((tensor({{1.0, 2.0}, {3.0, 4.0}}, mesh, {Shard(1)})), float32, {2, 2}, {1, 2, 3, 4});
    GIVES((tensor({{1}, {2}}, mesh, {Partial()})), int64, {2, 1}, {1, 2});
    GIVES((tensor({{1, 2.5}}, mesh)), float32, {1, 2}, {1, 2.5});
    GIVES((tensor({true, false}, mesh)), boolean, {2}, {1, 0});
    GIVES((tensor({7}, mesh, {}, {uint8})), uint8, {1}, {7});
    GIVES((tensor(0.5, mesh)), float32, {}, {0.5});
    GIVES((tensor({}, mesh)), float32, {0}, {});
    GIVES((tensor({{}, {}}, mesh)), float32, {2, 0}, {});
    GIVES((tensor(std::vector{3, 4}, mesh)), int64, {2}, {3, 4});
  });
}

RANKS_TEST("a running product passes through runs whose own products overflow") {
  check_math([](const MathOperands& given) {
    const DTensor x = given.make(float32, {8}, {1e-20, 1e-10, 1e25, 1e25, 0, 1, 1e30, 1e30});
    GIVES(cumprod(x, 0), float32, {8}, {1e-20, 1e-30, 1e-5, 1e20, 0, 0, 0, 0});
  });
}

RANKS_TEST("randperm gives one permutation on every mesh and layout") {
  on_ranks({3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    manual_seed(5);
    const std::vector<int64_t> alone = randperm(23, mesh.local()).to_vector<int64_t>();
    CHECK(std::ranges::is_permutation(alone, iota({23}).to_vector<int64_t>()));
    CHECK_FALSE(std::ranges::is_sorted(alone));
    for (const Placement& placement :
         Placements{Replicate(), Shard(0), Shard(0, Split::zigzag())}) {
      manual_seed(5);
      const DTensor order = randperm(23, mesh, {placement}, {int32});
      CHECK(order.placements() == Placements{placement});
      CHECK_EQ(order.to_vector<int64_t>(), alone);
    }
    CHECK_EQ(randperm(0, mesh, {Shard(0)}).shape(), Shape{0});
  });
}

RANKS_TEST("a captured graph replays the scans, statistics and factories in another layout") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const auto step = [&](const std::vector<DTensor>& in) -> std::vector<DTensor> {
      const DTensor x = in[0] * tensor({1, 0, 2, 3}, mesh, {Shard(0)}) + linspace(0, 0.3, 4, mesh);
      const DTensor y =
          cumprod(x, 0) + logcumsumexp(x, 0) + cummax(x, 0).values + median(x) * softplus(x);
      return {y, grad(sum(y), {in[0]})[0], randperm(5, mesh, {Shard(0)})};
    };
    const graph::Graph captured = graph::capture(step, {ones({4}, mesh).requires_grad()});
    const DTensor other = linspace(1, -2, 4, mesh, {Shard(0)}).requires_grad();
    manual_seed(1);
    const std::vector<DTensor> wanted = step({other});
    manual_seed(1);
    const std::vector<DTensor> found = captured({other});
    for (size_t i = 0; i < wanted.size(); ++i) CHECK(allclose(found[i], wanted[i]));
  });
}

TEST_CASE("the math ops refuse bad input by name") {
  check_math([](const MathOperands& given) {
    OPERANDS(given);
    CHECK_ERROR(a & m, "bitwise_and", "float32", "parentheses");
    CHECK_ERROR(~a, "bitwise_not", "float32");
    CHECK_ERROR(round(m), "round", "bool");
    CHECK_ERROR(softplus(n), "softplus", "int64");
    CHECK_ERROR(cumprod(a, 2), "cumprod", "2");
    CHECK_ERROR(logcumsumexp(n, 0), "logcumsumexp", "int64");
    CHECK_ERROR(diff(a, -1), "diff", "n is -1");
    CHECK_ERROR(median(v, 0), "median", "[0, 2]");
    CHECK_ERROR(max(v), "max", "[0, 2]");
    CHECK_ERROR(normalize(b), "normalize", "1");
    CHECK_ERROR(cosine_similarity(a, e), "cosine_similarity", "[2, 3]", "[6]");
    CHECK_ERROR(outer(a, b), "outer", "[2, 3]");
    CHECK_ERROR(split(n, 0), "split", "pieces of 0");
    CHECK_ERROR(movedim(a, {0, 1}, 0), "movedim", "[0, 1]");
    CHECK_ERROR(meshgrid({a}), "meshgrid", "[2, 3]");
    CHECK_ERROR(meshgrid({b}, {"yx"}), "meshgrid", "yx");
    CHECK_ERROR(huber_loss(a, p, {.delta = 0}), "huber_loss", "delta is 0");
    CHECK_ERROR(mse_loss(a, p, {Reduction::batchmean}), "mse_loss", "batchmean");
    CHECK_ERROR(nll_loss(a, n), "nll_loss", "[2, 3]", "[4]");
    CHECK_ERROR(cross_entropy(a, p, {.ignore_index = 1}), "cross_entropy", "probabilities");
    CHECK_ERROR(linspace(0, 1, -1, mesh), "linspace", "-1");
    CHECK_ERROR(randperm(300, mesh, {}, {uint8}), "randperm", "uint8", "299");
    CHECK_ERROR(tensor({{1, 2}, {3}}, mesh), "tensor", "[2]", "item 1 has [1]");
    CHECK_ERROR(tensor({1, {2}}, mesh), "tensor", "item 1 has [1]");
    CHECK_ERROR(derivative(b, 3, lgamma), "lgamma", "second order");
    CHECK_ERROR(derivative(z, 3, [](const DTensor& x) { return cumprod(x, 0); }), "cumprod");
  });
}

}  // namespace
}  // namespace tessera::testing
