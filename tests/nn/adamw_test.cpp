#include "tessera/nn/adamw.h"

#include <cmath>

#include "tessera/autograd/backward.h"
#include "tessera/inspect/trace.h"
#include "tessera/nn/parameter.h"
#include "tessera/ops/ops.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

/// The paper's algorithm, on one weight.
struct NaiveAdamW {
  void step(double grad, const nn::AdamWOptions& options) {
    ++steps;
    mean = options.beta1 * mean + (1 - options.beta1) * grad;
    square = options.beta2 * square + (1 - options.beta2) * grad * grad;
    const double direction =
        mean / (1 - std::pow(options.beta1, steps)) /
        (std::sqrt(square / (1 - std::pow(options.beta2, steps))) + options.eps);
    weight -= options.lr * (direction + options.weight_decay * weight);
  }

  double weight = 0;
  double mean = 0;
  double square = 0;
  int steps = 0;
};

RANKS_TEST("AdamW follows the naive algorithm on uneven and empty shards, without communication") {
  on_ranks({1, 2, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    for (const auto& [dtype, tolerance] :
         {std::pair(DType::float64, 1e-12), {DType::float32, 2e-6}, {DType::bfloat16, 4e-2}}) {
      manual_seed(2);
      const DTensor weight = randn({3, 11}, mesh, {Shard(0)}, {.dtype = dtype}).requires_grad();
      nn::AdamW optimizer(
          {weight}, {.lr = 0.2, .beta1 = 0.8, .beta2 = 0.9, .eps = 0.01, .weight_decay = 0.3});
      std::vector<NaiveAdamW> naive;
      for (const double value : weight.to_vector<double>()) naive.push_back({value});
      for (int step = 0; step < 5; ++step) {
        const DTensor slope = randn_like(weight);
        backward(sum(weight * slope));
        const Trace trace;
        optimizer.step();
        optimizer.zero_grad();
        CHECK(trace.collectives().empty());

        const std::vector<double> slopes = slope.to_vector<double>();
        for (size_t i = 0; i < naive.size(); ++i) naive[i].step(slopes[i], optimizer.options());
        optimizer.options().lr *= 0.9;
      }
      const std::vector<double> values = weight.to_vector<double>();
      for (size_t i = 0; i < naive.size(); ++i) {
        CHECK_LT(std::abs(values[i] - naive[i].weight), tolerance);
      }
    }
  });
}

TEST_CASE("AdamW changes neither a snapshot nor a weight without a gradient") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const DTensor used = ones({3}, mesh, {Shard(0)}).requires_grad();
    const DTensor idle = ones({3}, mesh).requires_grad();
    const DTensor snapshot = used.detach();
    backward(sum(used));
    nn::AdamW({used, idle}).step();
    CHECK_LT(used.to_vector<float>()[2], 1);
    CHECK_EQ(snapshot.to_vector<float>(), std::vector<float>(3, 1));
    CHECK_EQ(idle.to_vector<float>(), std::vector<float>(3, 1));
  });
}

TEST_CASE("an optimizer goes on training a parameter that is given a new value") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const nn::Parameter weight({3}, nn::constant(1));
    weight.place("weight", mesh, 0, Shard(0));
    weight.initialize();
    nn::AdamW optimizer({weight.stored()}, {.lr = 0.5, .eps = 0, .weight_decay = 0});
    backward(sum(weight.value() * -7));
    weight.set_value(full({3}, 4.0, mesh));
    backward(sum(weight.value()));
    optimizer.step();
    CHECK_LT(distance(weight.value().full_tensor().local(), Tensor::full({3}, 3.5)), 1e-6);
    CHECK_ERROR(weight.set_value(ones({3}, mesh, {}, {.dtype = DType::float64})), "float32",
                "float64");
  });
}

TEST_CASE("AdamW refuses what it cannot train") {
  on_ranks({1}, [](World& world) {
    const DTensor weight = ones({3}, DeviceMesh(world, {1})).requires_grad();
    CHECK_ERROR(nn::AdamW({weight, weight}), "parameter 1 stands twice");
    CHECK_ERROR(nn::AdamW({weight * 2}), "must be a leaf");
    CHECK(nn::AdamW({weight.detach()}).slots().size() == 1);
    CHECK_ERROR(nn::AdamW({weight}, {.beta2 = 1}), "betas 0.9 and 1");
    CHECK_ERROR(nn::AdamW({weight}, {.lr = NAN}), "lr nan");
  });
}

}  // namespace
}  // namespace tessera::testing
