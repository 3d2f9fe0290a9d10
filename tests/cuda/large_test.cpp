// Sizes that fill a GPU, where races between warps and overflows of 32 bits would show. They are
// too large to emulate, and need about 30 GB, so they run only with --no-skip.

#include "tessera/tensor/cuda/attention.h"
#include "tessera/tessera.h"

#include "tests/cuda/support.h"

namespace tessera::testing {
namespace {

/// The result and the gradients, for the batch, heads, key heads, length and depth in `sizes`.
std::vector<Tensor> attend_at_scale(const Shape& sizes, int64_t document, DType computed_in) {
  std::vector<Tensor> results;
  simulate(1, [&](World& world) {
    const DeviceMesh mesh(world, {1}, {.device = Device::cuda});
    manual_seed(1);
    const auto operand = [&](int64_t heads) {
      const Shape shape = {sizes[0], heads, sizes[3], sizes[4]};
      return to(randn(shape, mesh, {}, {.dtype = DType::bfloat16}), computed_in);
    };
    const std::vector<DTensor> x = {operand(sizes[1]).requires_grad(),
                                    operand(sizes[2]).requires_grad(),
                                    operand(sizes[2]).requires_grad()};
    AttentionOptions options{.causal = true};
    if (document > 0) {
      options.documents =
          expand(floor_divide(arange(0, sizes[3], 1, mesh), document), {sizes[0], sizes[3]});
    }
    const DTensor y = attention(x[0], x[1], x[2], options);
    backward(y, {.grad = operand(sizes[1])});
    CHECK_EQ(detail::cuda::attention_calls().fused, computed_in == DType::bfloat16 ? 2 : 0);
    for (const DTensor& each : {y.detach(), x[0].grad(), x[1].grad(), x[2].grad()})
      results.push_back(to(each, DType::float32).local().contiguous().to(Device::cpu));
  });
  return results;
}

/// The largest norm of a row's error, relative to that of the row or, if that is small, to one.
double worst_row(const Tensor& found, const Tensor& wanted) {
  const float* ours = found.data<float>();
  const float* theirs = wanted.data<float>();
  const int64_t width = wanted.size(3);
  double worst = 0;
  for (int64_t first = 0; first < wanted.numel(); first += width) {
    double error = 0;
    double norm = 0;
    for (int64_t i = first; i < first + width; ++i) {
      error += (ours[i] - theirs[i]) * (ours[i] - theirs[i]);
      norm += theirs[i] * theirs[i];
    }
    if (!std::isfinite(error)) return INFINITY;
    worst = std::max(worst, std::sqrt(error / std::max(norm, 1.0)));
  }
  return worst;
}

TEST_CASE("on a full GPU, fused attention equals float32 and repeats its bits" * doctest::skip()) {
  for (const auto& [sizes, document] : {std::pair{Shape{4, 16, 2, 2048, 64}, 0},
                                        {Shape{1, 16, 16, 4099, 128}, 0},
                                        {Shape{2, 14, 2, 3000, 128}, 700},
                                        {Shape{1, 8, 4, 3000, 256}, 0}}) {
    const std::vector<Tensor> wanted = attend_at_scale(sizes, document, DType::float32);
    const std::vector<Tensor> found = attend_at_scale(sizes, document, DType::bfloat16);
    const std::vector<Tensor> again = attend_at_scale(sizes, document, DType::bfloat16);
    const std::string name = to_string(sizes);
    for (size_t i = 0; i < wanted.size(); ++i) {
      INFO("result ", i, " of ", name);
      CHECK_LE(worst_row(found[i], wanted[i]), 0.1);
      CHECK(identical(found[i], again[i]));
    }
  }
}

TEST_CASE("kernels reach the end of a tensor of more than 2^31 elements" * doctest::skip()) {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1}, {.device = Device::cuda});
    constexpr int64_t kRows = (int64_t{1} << 21) + 5;
    const auto last_row = [](const DTensor& x) { return narrow(x, 0, -1, 1); };
    const DTensor x = randn({kRows, 1024}, mesh, {}, {.dtype = DType::bfloat16});
    const DTensor weight = randn({1024}, mesh, {}, {.dtype = DType::bfloat16});
    const DTensor angles = randn({512}, mesh);
    using RowWise = std::function<DTensor(const DTensor&)>;
    int number = 0;
    for (const RowWise& f : std::vector<RowWise>{
             [](const DTensor& a) { return a * a; }, [&](const DTensor& a) { return a + weight; },
             [](const DTensor& a) { return softmax(a, 1); },
             [](const DTensor& a) { return amax(a, 1); },
             [](const DTensor& a) { return flip(a, {1}); },
             [&](const DTensor& a) { return rms_norm(a, weight); },
             [&](const DTensor& a) { return rotary_embedding(a, cos(angles), sin(angles)); },
             [&](const DTensor& a) {
               return linear(a, expand(weight, {8, 1024}));
             }}) {
      ++number;
      INFO("function ", number);
      CHECK_LE(deviation(last_row(f(x)).local(), f(last_row(x)).local()), tolerance(x.dtype()));
    }
    CHECK_EQ(sum(x == x).item<int64_t>(), kRows * 1024);
  });
}

}  // namespace
}  // namespace tessera::testing
