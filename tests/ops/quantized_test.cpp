#include <cmath>

#include "tessera/tessera.h"

#include "tests/support/dice.h"
#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

Tensor all_of(const DTensor& x) { return x.detach().full_tensor().local(); }

RANKS_TEST(
    "a quantised matrix is within half a step, the same on any layout, and multiplies as it "
    "reads") {
  on_ranks({3, 4}, [](World& world) {
    for (int seed = 0; seed < seed_count(12); ++seed) {
      INFO("seed ", seed);
      Dice dice(seed * world.size());
      const DeviceMesh mesh(world, draw_mesh_shape(dice, world.size()));
      const auto drawn = [&](const Shape& shape) {
        return randn(shape, mesh, DrawnLayout(dice, shape, mesh.shape()).placements());
      };
      const int64_t n = dice.pick<int64_t>({1, 5, 12});
      const auto k = dice.pick<int64_t>({3, 32, 100, 270});
      // Groups differ in size by far more than one scale could span, and the first is zeros.
      DTensor matrix = drawn({n, k});
      matrix *= pow(1000, floor_divide(arange_like(matrix, 1), 32) % 2) *
                (arange_like(matrix, 1) >= std::min<int64_t>(k - 3, 32));
      const QuantizedMatrix quantized = quantize(matrix);
      CHECK(quantized.codes.layout() == matrix.layout());
      const DTensor read = dequantize(quantized);
      CHECK(identical(all_of(read), all_of(dequantize(quantize(matrix.full_tensor())))));

      const std::vector<double> given = matrix.to_vector<double>();
      const std::vector<double> found = read.to_vector<double>();
      int64_t too_far = 0;
      for (int64_t i = 0; i < n * k; ++i) {
        const int64_t first = i - i % k % 32;
        double largest = 0;
        for (int64_t j = first; j < std::min(first + 32, (i / k + 1) * k); ++j)
          largest = std::max(largest, std::abs(given[j]));
        too_far += std::abs(found[i] - given[i]) <= largest / 250 ? 0 : 1;
      }
      CHECK_EQ(too_far, 0);

      const DTensor x = drawn({dice.pick<int64_t>({0, 1, 7, 40}), k});
      const DTensor bias = drawn({n});
      const CloseOptions rounding{.rtol = 1e-5, .atol = k > 32 ? 0.02 : 1e-5};
      CHECK(allclose(quantized_linear(x, quantized, bias), linear(x, read, bias), rounding));
      const DTensor ids = randint(0, n, {2, 3}, mesh);
      CHECK(identical(all_of(quantized_embedding(ids, quantized)), all_of(read[ids])));
      x.requires_grad();
      CHECK(allclose(grad(sum(quantized_linear(x, quantized)), {x})[0],
                     expand(sum(read, 0), x.shape()), rounding));
    }
  });
}

RANKS_TEST("single rows keep float32's precision, though their codes are not centred") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const QuantizedMatrix weight = quantize(randn({39, 1000}, mesh, {Shard(1)}));
    const DTensor wide = to(dequantize(weight), DType::float64);
    for (const int64_t rows : {1, 3, 6}) {
      // With one sign, the corrections of the codes are at their largest.
      const DTensor x = rand({rows, 1000}, mesh) + 1;
      const DTensor exact = linear(to(x, DType::float64), wide);
      CHECK_LT(max(abs(quantized_linear(x, weight) - exact)).item<double>(),
               1e-6 * max(abs(exact)).item<double>());
    }
  });
}

TEST_CASE("huge and infinite activations give the same product in any number of rows") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    const QuantizedMatrix weight{full({9, 64}, 129, mesh, {}, {.dtype = DType::uint8}),
                                 full({9, 2}, 0.5, mesh, {}, {.dtype = DType::bfloat16})};
    for (const int64_t rows : {1, 4, 6}) {
      for (const double value : {0x1p120, double{INFINITY}}) {
        const DTensor product = quantized_linear(full({rows, 64}, value, mesh), weight);
        CHECK(all(product == 32 * value).item<bool>());
      }
    }
  });
}

TEST_CASE("a quantised product holds no more than a tile of its matrix as floats") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    const QuantizedMatrix weight{full({3000, 2048}, 129, mesh, {}, {.dtype = DType::uint8}),
                                 full({3000, 64}, 0.5, mesh, {}, {.dtype = DType::bfloat16})};
    for (const int64_t rows : {1, 17}) {
      const DTensor x = ones({rows, 2048}, mesh);
      const int64_t held = memory_stats().bytes_in_use;
      reset_peak_memory();
      CHECK(all(quantized_linear(x, weight) == 1024).item<bool>());
      CHECK_LT(memory_stats().peak_bytes - held, rows == 1 ? 100'000 : 5'000'000);
    }
    CHECK_ERROR(quantized_linear(ones({2, 5}, mesh), weight), "quantized_linear", "[2, 5]", "2048");
    CHECK_ERROR(dequantize({weight.codes, weight.codes}), "dequantize", "uint8[3000, 2048]",
                "quantize");
    CHECK_ERROR(quantize(ones({4}, mesh)), "quantize", "[4]", "matrix");
  });
}

}  // namespace
}  // namespace tessera::testing
