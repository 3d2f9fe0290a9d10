// The expected values are those of PyTorch 2.13.0 on one device.

#include <limits>

#include "tessera/dtensor/distribute.h"
#include "tessera/inspect/detail/difference.h"
#include "tessera/ops/ops.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using enum DType;
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();

/// The operands, cut along their last dims.
struct Given {
  DTensor make(DType dtype, const Shape& shape, const std::vector<double>& values) const {
    return distribute_tensor(Tensor::from(values, shape).to(dtype), mesh,
                             {shape.empty() ? Placement() : Shard(-1)});
  }

  DeviceMesh mesh;
  DTensor a = make(float32, {2, 3}, {0.5, -1.5, 2, 3, -0.25, 2});
  DTensor b = make(float32, {3}, {2, -1, 0.5});
  DTensor c = make(float32, {2, 3, 2}, {-4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7});
  DTensor p = make(float32, {3}, {0.25, 1, 3});
  DTensor o = make(float32, {5}, {1, kNaN, -kInf, 1, kInf});
  DTensor s = make(float32, {}, {1.5});
  DTensor d = make(float64, {}, {0.1});
  DTensor h = make(float16, {3}, {0.1, 300, -2.7});
  DTensor g = make(bfloat16, {3}, {0.1, 300, -2.7});
  DTensor n = make(int64, {4}, {7, -7, 0, 4});
  DTensor k = make(int64, {2, 2}, {2, 0, 1, 1});
  DTensor t = make(int64, {2}, {2, 0});
  DTensor i = make(int32, {3}, {3, -2, 5});
  DTensor u = make(uint8, {3}, {200, 100, 3});
  DTensor m = make(boolean, {3}, {1, 0, 1});
};
#define NAMES(given) const auto& [mesh, a, b, c, p, o, s, d, h, g, n, k, t, i, u, m] = given

void check_values(void (*checks)(const Given&)) {
  on_ranks({1, 2, 4}, [&](World& world) { checks({DeviceMesh(world, {-1})}); });
}

void check_value(const char* text, const DTensor& found, DType dtype, const Shape& shape,
                 const std::vector<double>& values) {
  // The terms of a pending sum are rounded on their own.
  const double tolerance = item_size(dtype) > 2               ? 1e-6
                           : found.layout().pending().empty() ? 0
                                                              : 1e-2;
  const std::string problem = detail::difference(found.full_tensor().local(),
                                                 Tensor::from(values, shape).to(dtype), tolerance);
  CHECK_MESSAGE(problem.empty(), std::string(text), " ", problem);
}
#define IS(expression, ...) check_value(#expression, expression, __VA_ARGS__)

RANKS_TEST("PyTorch's values: functions of each element") {
  check_values([](const Given& given) {
    NAMES(given);
    IS((neg(b)), float32, {3}, {-2, 1, -0.5});
    IS((abs(b)), float32, {3}, {2, 1, 0.5});
    IS((sign(b)), float32, {3}, {1, -1, 1});
    IS((floor(b)), float32, {3}, {2, -1, 0});
    IS((square(b)), float32, {3}, {4, 1, 0.25});
    IS((reciprocal(b)), float32, {3}, {0.5, -1, 2});
    IS((exp(b)), float32, {3}, {7.389056, 0.3678795, 1.648721});
    IS((expm1(b)), float32, {3}, {6.389056, -0.6321205, 0.6487213});
    IS((sin(b)), float32, {3}, {0.9092974, -0.841471, 0.4794255});
    IS((cos(b)), float32, {3}, {-0.4161468, 0.5403023, 0.8775826});
    IS((tanh(b)), float32, {3}, {0.9640276, -0.7615942, 0.4621172});
    IS((erf(b)), float32, {3}, {0.9953223, -0.8427008, 0.5204999});
    IS((sigmoid(b)), float32, {3}, {0.880797, 0.2689414, 0.6224594});
    IS((relu(b)), float32, {3}, {2, 0, 0.5});
    IS((sqrt(p)), float32, {3}, {0.5, 1, 1.732051});
    IS((rsqrt(p)), float32, {3}, {2, 1, 0.5773503});
    IS((log(p)), float32, {3}, {-1.386294, 0, 1.098612});
    IS((log1p(p)), float32, {3}, {0.2231435, 0.6931472, 1.386294});
    IS((silu(b)), float32, {3}, {1.761594, -0.2689414, 0.3112297});
    IS((gelu(b)), float32, {3}, {1.9545, -0.1586553, 0.3457312});
    IS((gelu(b, {.approximate = true})), float32, {3}, {1.954598, -0.158808, 0.345714});
    IS((expm1(b * 1e-10) * 1e10), float32, {3}, {2, -1, 0.5});
    IS((log1p(b * 1e-10) * 1e10), float32, {3}, {2, -1, 0.5});
    IS((relu(o)), float32, {5}, {1, kNaN, 0, 1, kInf});
    IS((sigmoid(o)), float32, {5}, {0.7310586, kNaN, 0, 0.7310586, 1});
    IS((exp(o)), float32, {5}, {2.718282, kNaN, 0, 2.718282, kInf});
    IS((tanh(o)), float32, {5}, {0.7615942, kNaN, -1, 0.7615942, 1});
    IS((erf(o)), float32, {5}, {0.8427008, kNaN, -1, 0.8427008, 1});
    IS((sign(o)), float32, {5}, {1, 0, -1, 1, 1});
    IS((isnan(o)), boolean, {5}, {0, 1, 0, 0, 0});
    IS((isfinite(o)), boolean, {5}, {1, 0, 0, 1, 0});
  });
}

RANKS_TEST("PyTorch's values: arithmetic and comparisons") {
  check_values([](const Given& given) {
    NAMES(given);
    IS((a + b), float32, {2, 3}, {2.5, -2.5, 2.5, 5, -1.25, 2.5});
    IS((2 - b), float32, {3}, {0, 3, 1.5});
    IS((a * b), float32, {2, 3}, {1, 1.5, 1, 6, 0.25, 1});
    IS((a / b), float32, {2, 3}, {0.25, 1.5, 4, 1.5, 0.25, 4});
    IS((pow(p, b)), float32, {3}, {0.0625, 1, 1.732051});
    IS((pow(2, b)), float32, {3}, {4, 0.5, 1.414214});
    IS((pow(n, 3)), int64, {4}, {343, -343, 0, 64});
    IS((maximum(a, b)), float32, {2, 3}, {2, -1, 2, 3, -0.25, 2});
    IS((minimum(a, b)), float32, {2, 3}, {0.5, -1.5, 0.5, 2, -1, 0.5});
    IS((remainder(a, b)), float32, {2, 3}, {0.5, -0.5, 0, 1, -0.25, 0});
    IS((floor_divide(a, b)), float32, {2, 3}, {0, 1, 4, 1, 0, 4});
    IS((n % 3), int64, {4}, {1, 2, 0, 1});
    IS((n % -3), int64, {4}, {-2, -1, 0, -2});
    IS((floor_divide(n, -2)), int64, {4}, {-4, 3, 0, -2});
    IS((floor_divide(b, 0)), float32, {3}, {kInf, -kInf, kInf});
    IS((lerp(a, b, 0.25)), float32, {2, 3}, {0.875, -1.375, 1.625, 2.75, -0.4375, 1.625});
    IS((lerp(a, b, p)), float32, {2, 3}, {0.875, -1, -2.5, 2.75, -1, -2.5});
    IS((a == b), boolean, {2, 3}, {0, 0, 0, 0, 0, 0});
    IS((a != b), boolean, {2, 3}, {1, 1, 1, 1, 1, 1});
    IS((a < b), boolean, {2, 3}, {1, 1, 0, 0, 0, 0});
    IS((a <= b), boolean, {2, 3}, {1, 1, 0, 0, 0, 0});
    IS((a > b), boolean, {2, 3}, {0, 0, 1, 1, 1, 1});
    IS((a >= b), boolean, {2, 3}, {0, 0, 1, 1, 1, 1});
    IS((logical_not(n)), boolean, {4}, {0, 0, 1, 0});
    IS((logical_and(m, b > 0)), boolean, {3}, {1, 0, 1});
    IS((logical_or(m, b > 1)), boolean, {3}, {1, 0, 1});
    IS((where(m, a, 9)), float32, {2, 3}, {0.5, 9, 2, 3, 9, 2});
    IS((masked_fill(a, m, -1)), float32, {2, 3}, {-1, -1.5, -1, -1, -0.25, -1});
    IS((tril(a)), float32, {2, 3}, {0.5, 0, 0, 3, -0.25, 0});
    IS((triu(a, 1)), float32, {2, 3}, {0, -1.5, 2, 0, 0, 2});
    IS((maximum(o, 0)), float32, {5}, {1, kNaN, 0, 1, kInf});
    IS((clamp(a, {.min = -1, .max = 2.5})), float32, {2, 3}, {0.5, -1, 2, 2.5, -0.25, 2});
    IS((clamp(b, {.min = 1, .max = 0})), float32, {3}, {0, 0, 0});
  });
}

RANKS_TEST("PyTorch's values: dtypes and their promotion") {
  check_values([](const Given& given) {
    NAMES(given);
    IS((u + u), uint8, {3}, {144, 200, 6});
    IS((u * 2), uint8, {3}, {144, 200, 6});
    IS((u - 201), uint8, {3}, {255, 155, 58});
    IS((-u), uint8, {3}, {56, 156, 253});
    IS((u + i), int32, {3}, {203, 98, 8});
    IS((i * 2.5), float32, {3}, {7.5, -5, 12.5});
    IS((i / 2), float32, {3}, {1.5, -1, 2.5});
    IS((i + select(t, 0, 0)), int32, {3}, {5, 0, 7});
    IS((m + m), boolean, {3}, {1, 0, 1});
    IS((m * 2), int64, {3}, {2, 0, 2});
    IS((m + u), uint8, {3}, {201, 100, 4});
    IS((h + g), float32, {3}, {0.2000732, 600, -5.402344});
    IS((h * b), float32, {3}, {0.1999512, -300, -1.349609});
    IS((h * h), float16, {3}, {0.009994507, kInf, 7.285156});
    IS((h + 1), float16, {3}, {1.099609, 301, -1.699219});
    IS((g + 1), bfloat16, {3}, {1.101562, 300, -1.703125});
    IS((g * 3), bfloat16, {3}, {0.3007812, 900, -8.125});
    IS((h * i), float16, {3}, {0.2998047, -600, -13.5});
    IS((h == 0.1), boolean, {3}, {1, 0, 0});
    IS((g == 0.1), boolean, {3}, {1, 0, 0});
    IS((b * d), float32, {3}, {0.2, -0.1, 0.05});
    IS((i * d), float64, {3}, {0.3, -0.2, 0.5});
    IS((s * d), float64, {}, {0.15});
    IS((lerp(s, s * 3, 0.25)), float32, {}, {2.25});
    IS((where(m, i, 0.5)), float32, {3}, {3, 0.5, 5});
    IS((where(m, 1, 2)), int64, {3}, {1, 2, 1});
    IS((sum(u)), int64, {}, {303});
    IS((sum(m)), int64, {}, {2});
    IS((prod(i)), int64, {}, {-30});
    IS((sum(g)), bfloat16, {}, {298});
    IS((mean(h)), float16, {}, {99.125});
    IS((amax(u)), uint8, {}, {200});
    IS((cumsum(u, 0)), int64, {3}, {200, 300, 303});
    IS((cumsum(m, 0)), int64, {3}, {1, 1, 2});
    IS((exp(i)), float32, {3}, {20.08554, 0.1353353, 148.4132});
    IS((floor(i)), int32, {3}, {3, -2, 5});
    IS((square(u)), uint8, {3}, {64, 16, 9});
    IS((square(m)), int64, {3}, {1, 0, 1});
    IS((pow(i, 0.5)), float32, {3}, {1.732051, kNaN, 2.236068});
    IS((pow(m, 2)), int64, {3}, {1, 0, 1});
    IS((pow(i, 2.0)), float32, {3}, {9, 4, 25});
    IS((softmax(g, 0)), bfloat16, {3}, {0, 1, 0});
    IS((matmul(i, i)), int32, {}, {38});
    IS((matmul(g, g)), bfloat16, {}, {90112});
    IS((logsumexp(i, 0)), float32, {}, {5.127731});
    IS((clamp(i, {.max = 2.5})), float32, {3}, {2.5, -2, 2.5});
    IS((cat({i, h})), float16, {6}, {3, -2, 5, 0.09997559, 300, -2.699219});
    IS((to(a, int32)), int32, {2, 3}, {0, -1, 2, 3, 0, 2});
    IS((to(n, boolean)), boolean, {4}, {1, 1, 0, 1});
    IS((to(n, uint8)), uint8, {4}, {7, 249, 0, 4});
    IS((to(h, bfloat16)), bfloat16, {3}, {0.1000977, 300, -2.703125});
    IS((to(b * 1e5, float16)), float16, {3}, {kInf, -kInf, 49984});
    IS((any(u)), boolean, {}, {1});
  });
}

RANKS_TEST("PyTorch's values: factories") {
  check_values([](const Given& given) {
    NAMES(given);
    IS((arange(3, mesh)), int64, {3}, {0, 1, 2});
    IS((arange(5, -2, -3, mesh)), int64, {3}, {5, 2, -1});
    IS((arange(0, 1, 0.3, mesh)), float32, {4}, {0, 0.3, 0.6, 0.9});
    IS((arange(2, 2, 1, mesh)), int64, {0}, {});
    IS((full({2}, 7, mesh)), int64, {2}, {7, 7});
    IS((full({2}, 0.5, mesh, {Partial()})), float32, {2}, {0.5, 0.5});
    IS((full({}, true, mesh)), boolean, {}, {1});
    IS((eye(2, 3, mesh, {Shard(1)})), float32, {2, 3}, {1, 0, 0, 0, 1, 0});
    IS((ones({2}, mesh)), float32, {2}, {1, 1});
    IS((zeros_like(u)), uint8, {3}, {0, 0, 0});
    IS((full_like(i, 2.7)), int32, {3}, {2, 2, 2});
  });
}

RANKS_TEST("PyTorch's values: shapes and slices") {
  check_values([](const Given& given) {
    NAMES(given);
    IS((flatten(c, 1)), float32, {2, 6}, {-4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7});
    IS((flatten(s)), float32, {1}, {1.5});
    IS((unsqueeze(b, -1)), float32, {3, 1}, {2, -1, 0.5});
    IS((transpose(a, 0, 1)), float32, {3, 2}, {0.5, 3, -1.5, -0.25, 2, 2});
    IS((narrow(a, 1, -2, 2)), float32, {2, 2}, {-1.5, 2, -0.25, 2});
    IS((select(c, 1, -1)), float32, {2, 2}, {0, 1, 6, 7});
    IS((clone(a)), float32, {2, 3}, {0.5, -1.5, 2, 3, -0.25, 2});
    IS((roll(a, 4, 1)), float32, {2, 3}, {2, 0.5, -1.5, 2, 3, -0.25});
    IS((repeat_interleave(b, 2, 0)), float32, {6}, {2, 2, -1, -1, 0.5, 0.5});
    IS((chunk(n, 3)[1]), int64, {2}, {0, 4});
    IS((chunk(a, 2, 1)[1]), float32, {2, 1}, {2, 2});
    IS((unflatten(n, 0, {-1, 2})), int64, {2, 2}, {7, -7, 0, 4});
    IS((reshape(a, {3, -1})), float32, {3, 2}, {0.5, -1.5, 2, 3, -0.25, 2});
    IS((permute(c, {2, 0, 1})), float32, {2, 2, 3}, {-4, -2, 0, 2, 4, 6, -3, -1, 1, 3, 5, 7});
    IS((squeeze(narrow(c, 1, 1, 1))), float32, {2, 2}, {-2, -1, 4, 5});
    IS((expand(b, {2, -1})), float32, {2, 3}, {2, -1, 0.5, 2, -1, 0.5});
    IS((contiguous(transpose(k, 0, 1))), int64, {2, 2}, {2, 1, 0, 1});
    IS((slice(n, 0, -3, 99, 2)), int64, {2}, {-7, 4});
    IS((split(n, {1, 3})[1]), int64, {3}, {-7, 0, 4});
    IS((cat({a, k}, 1)), float32, {2, 5}, {0.5, -1.5, 2, 2, 0, 3, -0.25, 2, 1, 1});
    IS((stack({b, p}, 1)), float32, {3, 2}, {2, 0.25, -1, 1, 0.5, 3});
    IS((flip(a, {0, 1})), float32, {2, 3}, {2, -0.25, 3, 2, -1.5, 0.5});
    IS((pad(a, 1, 2, -1, 9)), float32, {2, 4}, {9, 9, 0.5, -1.5, 9, 9, 3, -0.25});
  });
}

RANKS_TEST("PyTorch's values: reductions and statistics") {
  check_values([](const Given& given) {
    NAMES(given);
    IS((sum(a, 0)), float32, {3}, {3.5, -1.75, 4});
    IS((mean(a)), float32, {}, {0.9583333});
    IS((prod(a, 1)), float32, {2}, {-1.5, -1.5});
    IS((amax(a, 1)), float32, {2}, {2, 3});
    IS((amin(a, 0)), float32, {3}, {0.5, -1.5, 2});
    IS((amax(o)), float32, {}, {kNaN});
    IS((any(a > 2, 1)), boolean, {2}, {0, 1});
    IS((all(a > 0, 0)), boolean, {3}, {1, 0, 1});
    IS((cumsum(a, 1)), float32, {2, 3}, {0.5, -1, 1, 3, 2.75, 4.75});
    IS((var(a, 1)), float32, {2}, {3.083333, 2.770833});
    IS((logsumexp(a, 1)), float32, {2}, {2.225802, 3.341214});
    IS((softmax(a, 1)), float32, {2, 3},
       {0.1780302, 0.02409377, 0.797876, 0.710907, 0.02756486, 0.2615281});
    IS((log_softmax(a, 0)), float32, {2, 3},
       {-2.57889, -1.501929, -0.6931472, -0.07888975, -0.251929, -0.6931472});
    IS((softmax(b * 1000, 0)), float32, {3}, {1, 0, 0});
    IS((sum(c, {0, 2}, {.keepdim = true})), float32, {1, 3, 1}, {-2, 6, 14});
    IS((stddev(a, 0, {.correction = 0})), float32, {3}, {1.25, 0.625, 0});
    IS((vector_norm(a)), float32, {}, {4.422952});
    IS((vector_norm(a, 1, {.ord = 0})), float32, {2}, {3, 3});
    IS((vector_norm(a, 1, {.ord = 1})), float32, {2}, {4, 5.25});
    IS((vector_norm(a, 1, {.ord = 3})), float32, {2}, {2.257179, 3.271553});
    IS((vector_norm(a, 1, {.ord = -1})), float32, {2}, {0.3157895, 0.2068965});
    IS((vector_norm(a, 1, {.ord = -kInf})), float32, {2}, {0.5, 0.25});
    IS((layer_norm(a, b, p)), float32, {2, 3},
       {0.4824947, 2.278721, 3.581237, 2.334668, 2.348903, 3.153284});
    IS((rms_norm(a, b)), float32, {2, 3},
       {0.6793647, 1.019047, 0.6793647, 2.8754, 0.1198083, 0.4792333});
  });
}

RANKS_TEST("PyTorch's values: sorting") {
  check_values([](const Given& given) {
    NAMES(given);
    IS((argmax(a)), int64, {}, {3});
    IS((argmax(a, 0)), int64, {3}, {1, 1, 0});
    IS((argmin(o)), int64, {}, {1});
    IS((max(a, 0).values), float32, {3}, {3, -0.25, 2});
    IS((max(a, 0).indices), int64, {3}, {1, 1, 0});
    IS((min(a, 1).values), float32, {2}, {-1.5, -0.25});
    IS((min(a, 1).indices), int64, {2}, {1, 1});
    IS((max(o, 0).indices), int64, {}, {1});
    IS((sort(o).values), float32, {5}, {-kInf, 1, 1, kInf, kNaN});
    IS((topk(a, 2).values), float32, {2, 2}, {2, 0.5, 3, 2});
    IS((topk(a, 2).indices), int64, {2, 2}, {2, 0, 0, 2});
    IS((min(a, 0, {.keepdim = true}).indices), int64, {1, 3}, {0, 0, 0});
    IS((argsort(o)), int64, {5}, {2, 0, 3, 4, 1});
    IS((argsort(o, 0, {.descending = true})), int64, {5}, {1, 4, 0, 3, 2});
    IS((topk(n, 2, 0, {.largest = false}).indices), int64, {2}, {1, 2});
  });
}

RANKS_TEST("PyTorch's values: indexing") {
  check_values([](const Given& given) {
    NAMES(given);
    IS((index_select(a, 1, t)), float32, {2, 2}, {2, 0.5, 2, 3});
    IS((gather(a, 1, k)), float32, {2, 2}, {2, 0.5, -0.25, -0.25});
    IS((scatter_add(a, 1, k, a)), float32, {2, 3}, {-1, -1.5, 2.5, 3, 2.5, 2});
    IS((scatter(a, 1, k, a)), float32, {2, 3}, {-1.5, -1.5, 0.5, 3, -0.25, 2});
    IS((scatter(a, 1, narrow(k, 0, 0, 1), 9)), float32, {2, 3}, {9, -1.5, 9, 3, -0.25, 2});
    IS((index_add(a, 1, t, narrow(a, 1, 0, 2))), float32, {2, 3}, {-1, -1.5, 2.5, 2.75, -0.25, 5});
    IS((bincount(abs(n))), int64, {8}, {1, 0, 0, 0, 1, 0, 0, 2});
    IS((embedding(k, transpose(a, 0, 1))), float32, {2, 2, 2},
       {2, 2, 0.5, 3, -1.5, -0.25, -1.5, -0.25});
    IS((one_hot(t, 3)), int64, {2, 3}, {0, 0, 1, 1, 0, 0});
    IS((bincount(flatten(k), {.weights = to(n, float32), .minlength = 4})), float32, {4},
       {-7, 4, 7, 0});
  });
}

RANKS_TEST("PyTorch's values: products") {
  check_values([](const Given& given) {
    NAMES(given);
    IS((matmul(a, b)), float32, {2}, {3.5, 7.25});
    IS((matmul(b, c)), float32, {2, 2}, {-6, -4.5, 3, 4.5});
    IS((matmul(a, c)), float32, {2, 2, 2}, {1, 2, -11.5, -6.75, 7, 8, 17, 21.75});
    IS((matmul(b, p)), float32, {}, {1});
    IS((linear(b, a, narrow(p, 0, 0, 2))), float32, {2}, {3.75, 8.25});
    IS((einsum("ij,j,j->i", {a, b, p})), float32, {2}, {4.75, 4.75});
    IS((einsum("ij,bjk,j->kb", {a, c, b})), float32, {2, 2}, {-31.5, 33, -20.75, 43.75});
    IS((einsum("...j,j", {a, b})), float32, {2}, {3.5, 7.25});
    IS((einsum("i...,i...->...", {c, c})), float32, {3, 2}, {20, 18, 20, 26, 36, 50});
    IS((einsum("ii->i", {k})), int64, {2}, {2, 1});
    IS((einsum("ii", {k})), int64, {}, {3});
    IS((einsum("iji->ji", {c})), float32, {3, 2}, {-4, 3, -2, 5, 0, 7});
    IS((einsum("ba", {a})), float32, {3, 2}, {0.5, 3, -1.5, -0.25, 2, 2});
    IS((einsum("i,j", {t, t})), int64, {2, 2}, {4, 0, 0, 0});
    IS((einsum("ij,ij->ij", {a, unsqueeze(b, 0)})), float32, {2, 3}, {1, 1.5, 1, 6, 0.25, 1});
    IS((einsum("...i->i", {c})), float32, {2}, {6, 12});
    IS((einsum(",i->i", {s, b})), float32, {3}, {3, -1.5, 0.75});
    IS((einsum("Ab,bB", {a, transpose(a, 0, 1) + 1})), float32, {2, 2},
       {7.5, 6.875, 10.625, 17.8125});
  });
}

RANKS_TEST("PyTorch's values: losses") {
  check_values([](const Given& given) {
    NAMES(given);
    IS((cross_entropy(a, t)), float32, {}, {0.2835078});
    IS((cross_entropy(a, t, {.weight = p, .label_smoothing = 0.1})), float32, {}, {0.3397741});
    IS((cross_entropy(a, t, {.ignore_index = 0})), float32, {}, {0.2258021});
    IS((cross_entropy(c, k, {.reduction = Reduction::none})), float32, {2, 2},
       {0.1429316, 4.142931, 2.142932, 2.142932});
    IS((mse_loss(b, p)), float32, {}, {4.4375});
    IS((binary_cross_entropy_with_logits(b, p / 4)), float32, {}, {1.054756});
    IS((binary_cross_entropy_with_logits(b * 100, p / 4, {p, p, Reduction::none})), float32, {3},
       {46.875, 25, 37.5});
  });
}

RANKS_TEST("allclose is relative to its second operand, and NaN is close to nothing") {
  check_values([](const Given& given) {
    NAMES(given);
    CHECK(allclose(a, a * (1 + 5e-6)));
    CHECK(!allclose(a, a * (1 + 5e-5)));
    CHECK(allclose(b * 0, b, {.rtol = 1}));
    CHECK(!allclose(b, b * 0, {.rtol = 1}));
    CHECK(!allclose(o, o));
    CHECK(allclose(o, o, {.equal_nan = true}));
    CHECK(!allclose(o, abs(o), {.rtol = 9, .equal_nan = true}));
  });
}

RANKS_TEST("in-place ops keep the dtype and the cuts of their target") {
  check_values([](const Given& given) {
    NAMES(given);
    DTensor x = clone(i);
    IS((x += select(n, 0, 0)), int32, {3}, {10, 5, 12});
    IS((x *= m), int32, {3}, {10, 0, 12});
    IS((clamp_(x, {.max = 11})), int32, {3}, {10, 0, 11});
    IS((write_slice_(x, t, 0, -2)), int32, {3}, {10, 2, 0});
    IS((copy_(x, p)), int32, {3}, {0, 1, 3});
    IS((fill_(x, 4)), int32, {3}, {4, 4, 4});
    CHECK(x.layout() == i.layout());
    IS((i), int32, {3}, {3, -2, 5});
  });
}

}  // namespace
}  // namespace tessera::testing
