#include "tests/support/traffic.h"

#include <cmath>

#include "tessera/autograd/backward.h"
#include "tessera/ops/ops.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

struct Sample {
  const char* text;
  DTensor (*function)(const DTensor&);
};
#define OF(...)                                                \
  {                                                            \
    #__VA_ARGS__, [](const DTensor& x) { return __VA_ARGS__; } \
  }

RANKS_TEST("reshaping, slicing and joining leave the data where it is") {
  const Sample samples[] = {
      OF(reshape(x, {-1})),
      OF(flatten(x, 0, 1)),
      OF(unflatten(flatten(x, 1), 1, {x.size(1), x.size(2)})),
      OF(transpose(unsqueeze(x, 1), 0, -1)),
      OF(expand(x, {2, -1, -1, -1})),
      OF(repeat_interleave(x, 3, 1)),
      OF(slice(x, 1, 2, 9, 3)),
      OF(narrow(x, 0, 1, 3)),
      OF(select(x, 1, 7)),
      OF(split(x, {1, 9}, 1)[1]),
      OF(chunk(x, 3, 1)[2]),
      OF(cat({x, narrow(x, 1, 3, 4), x}, 1)),
      OF(stack({x, x}, 1)),
      OF(flip(x, {0, 1})),
      OF(roll(x, 3, 1)),
      OF(pad(x, 1, 2, 1)),
      OF(unbind(x, 1)[7]),
      OF(movedim(x, 0, 2)),
  };
  on_ranks({4}, [&](World& world) {
    const DeviceMesh mesh(world, {2, 2});
    for (const char* placements : {"S0,S1", "S1,S1", "Z1,P(sum)", "S2,R"}) {
      for (const Sample& sample : samples) {
        INFO(std::string(sample.text), " of ", std::string(placements));
        const DTensor x = ones({5, 10, 3}, mesh, parse_placements(placements));
        Traffic traffic;
        sample.function(x);
        CHECK_EQ(traffic.names, std::vector<std::string>());
      }
    }
  });
}

RANKS_TEST("over a cut dim, what travels forward and backward does not grow with that dim") {
  const Sample samples[] = {
      OF(softmax(x, 1)),
      OF(log_softmax(x, 1)),
      OF(logsumexp(x, 1)),
      OF(var(x, 1)),
      OF(stddev(x)),
      OF(vector_norm(x, 1)),
      OF(layer_norm(x, ones_like(select(x, 0, 0)))),
      OF(rms_norm(x)),
      OF(amax(x, 1)),
      OF(argmax(x, 1)),
      OF(min(x, 1).values),
      OF(topk(x, 3).values),
      OF(cumsum(x, 1)),
      OF(cumprod(x, 1)),
      OF(logcumsumexp(x, 1)),
      OF(cummax(x, 1).values),
      OF(diff(x)),
      OF(cosine_similarity(x, exp(x))),
      OF(cross_entropy(x, sigmoid(x))),
      OF(multinomial(exp(x), 2)),
      OF(gather(x, 1, ones({6, 2}, x.mesh(), {}, {.dtype = DType::int64}))),
      OF(embedding(arange(9, x.mesh()), transpose(x, 0, 1))),
  };
  on_ranks({3, 4}, [&](World& world) {
    const DeviceMesh mesh(world, {-1});
    const auto bytes = [&](const Sample& sample, const Shard& cut, int64_t width) {
      const DTensor x = randn({6, width}, mesh, {cut}).requires_grad();
      Traffic traffic;
      const DTensor total = sum(square(sample.function(x)));
      total.item<double>();
      if (total.needs_grad()) backward(total);
      return traffic.bytes;
    };
    for (const Sample& sample : samples) {
      for (const Shard& cut : {Shard(1), Shard(1, Split::zigzag())}) {
        INFO(std::string(sample.text), " of ", to_string(cut));
        const int64_t narrow = bytes(sample, cut, 101);
        CHECK_EQ(bytes(sample, cut, 2021), narrow);
        CHECK_LT(narrow, 2048);
      }
    }
  });
}

RANKS_TEST("cross-entropy over a cut vocabulary moves under 8 KiB, forward and backward") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {4});
    const DTensor logits = zeros({64, 50257}, mesh, {Shard(1)}).requires_grad();
    const DTensor target = randint(0, 50257, {64}, mesh);
    for (const double smoothing : {0.0, 0.1}) {
      Traffic traffic;
      const DTensor loss = cross_entropy(logits, target, {.label_smoothing = smoothing});
      backward(loss);
      CHECK_EQ(loss.item<double>(), doctest::Approx(std::log(50257)));
      CHECK_LT(traffic.bytes, 8192);
      CHECK(logits.grad().layout() == logits.layout());
    }
  });
}

RANKS_TEST("thousands of cut tensors are joined and split again where they lie") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    std::vector<DTensor> parts;
    parts.reserve(2000);
    for (int i = 0; i < 2000; ++i) {
      parts.push_back(full({2 + i % 3}, 1. * i, mesh, {Shard(0)}).requires_grad());
    }
    Traffic traffic;
    const DTensor joined = cat(parts);
    backward(joined, {.grad = joined.detach()});
    CHECK_EQ(traffic.names, std::vector<std::string>());
    CHECK_EQ(parts[1234].grad().to_vector<float>(), std::vector<float>(3, 1234));
  });
}

}  // namespace
}  // namespace tessera::testing
