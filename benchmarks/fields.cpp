// Convolutions of an image whose rows are cut, and the Fourier transform of a cube in slabs.

#include "benchmarks/fields.h"

#include <cmath>

#include "tessera/tessera.h"

namespace tessera::benchmarks {
namespace {

auto convolution_passes(int64_t rows) {
  return [=](const Bench& bench) -> Result {
    constexpr int64_t kChannels = 32;
    constexpr int64_t kColumns = 512;
    constexpr int64_t kLayers = 4;
    const DeviceMesh mesh = bench.mesh();
    nn::Sequential model;
    for (int i = 0; i < kLayers; ++i) {
      model.emplace_back<nn::Conv2d>(kChannels, kChannels, 3, nn::ConvLayerOptions{.padding = 1});
      model.emplace_back<nn::ReLU>();
    }
    nn::initialize(model, mesh);
    const DTensor x = randn({1, kChannels, rows, kColumns}, mesh, {Shard(2)}).requires_grad();
    const auto passes = [&] {
      const DTensor loss = sum(model(x));
      backward(loss);
      loss.item<double>();
    };
    return {bench.median_seconds(passes, 1, 3),
            static_cast<double>(kLayers * 6 * 9 * kChannels * x.numel())};
  };
}

auto cube_transform(const Shape& shape) {
  return [=](const Bench& bench) -> Result {
    const DeviceMesh mesh = bench.mesh();
    const DTensor real_part = randn(shape, mesh, {Shard(0)});
    const DTensor z = make_complex(real_part, -real_part);
    const auto points = static_cast<double>(z.numel());
    return {bench.median_seconds([&] { fft::fftn(z); }), 5 * points * std::log2(points)};
  };
}

}  // namespace

Workloads field_workloads() {
  Workloads all = {{"convolution", convolution_passes(512)},
                   {"convolution_10x", convolution_passes(5120)},
                   {"fft", cube_transform({kFftPoints, kFftPoints, kFftPoints})},
                   {"fft_10x", cube_transform({10 * kFftPoints, kFftPoints, kFftPoints})},
                   {"fft_prime", cube_transform({251, 251, 251})}};
  all.merge(fftw_workloads());
  return all;
}

}  // namespace tessera::benchmarks
