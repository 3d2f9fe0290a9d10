// Measuring a machine for the dry run's estimate.

#include <fmt/core.h>
#include <unistd.h>

#include "tessera/tessera.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {
namespace {

class Calibration {
 public:
  explicit Calibration(const Bench& bench)
      : bench_(bench), own_(bench.mesh().local()), scale_(bench.device == Device::cuda ? 8 : 1) {}

  /// Of a linear layer's three products, forward and backward.
  double product_flops(DType dtype) const {
    const int64_t rows = 1024 * scale_;
    const int64_t width = 768 * scale_;
    const DTensor x = randn({rows, width}, own_, {}, {.dtype = dtype}).requires_grad();
    const DTensor weight = randn({width, width}, own_, {}, {.dtype = dtype}).requires_grad();
    const auto products = [&] { grad(linear(x, weight), {x, weight}, {.grad = x.detach()}); };
    return 6 * static_cast<double>(rows * width * width) / seconds(products, 2);
  }

  /// Causal, forward and backward.
  double attention_flops(DType dtype) const {
    constexpr int64_t kHeads = 8;
    const int64_t length = 512 * scale_;
    const int64_t depth = scale_ > 1 ? 128 : 64;
    const DTensor x = randn({2, kHeads, length, depth}, own_, {}, {.dtype = dtype}).requires_grad();
    const auto attend = [&] {
      grad(attention(x, x, x, {.causal = true}), {x}, {.grad = x.detach()});
    };
    return 7 * static_cast<double>(x.numel() * length) / seconds(attend, 2);
  }

  /// Of a sum of tensors that are too large for the caches.
  double memory_bandwidth() const {
    const DTensor a = randn({4096 * scale_, 2048}, own_);
    const DTensor b = a * 2;
    return 3 * 4 * static_cast<double>(a.numel()) / seconds([&] { add(a, b); }, 3);
  }

  double kernel_latency() const {
    const DTensor x = ones({1}, own_);
    return seconds([&] { add(x, x); }, 1000);
  }

  /// From all-gathers among `ranks`, which all ranks make at once, each in its own group.
  Link link(const std::vector<int>& ranks) const {
    const Communicator group = bench_.world.group(ranks);
    const auto gathering = [&](int64_t bytes, int inner) {
      const Tensor x = Tensor::zeros({bytes}, DType::uint8, bench_.device);
      return seconds([&] { group.all_gather(x).wait(); }, inner);
    };
    const int64_t bytes = detail::ceil_div(scale_ << 23, group.size());
    const int others = group.size() - 1;
    // On GPUs it is a ring, with a hop for each other member.
    return {gathering(4, 200) / (bench_.device == Device::cuda ? std::max(others, 1) : 1),
            static_cast<double>(bytes * others) / gathering(bytes, 5)};
  }

 private:
  double seconds(const std::function<void()>& work, int inner) const {
    return bench_.median_seconds(work, inner, 9);
  }

  const Bench& bench_;
  DeviceMesh own_;
  /// A GPU needs larger tensors to reach its rates.
  int64_t scale_;
};

}  // namespace

Hardware calibrate(const Bench& bench) {
  const World& world = bench.world;
  const bool is_gpu = bench.device == Device::cuda;
  std::map<int, std::vector<int>> by_host;
  for (int rank = 0; rank < world.size(); ++rank) by_host[world.host_of(rank)].push_back(rank);
  const std::vector<int>& near = by_host[world.host_of(world.rank())];
  const auto place = static_cast<size_t>(std::ranges::find(near, world.rank()) - near.begin());
  std::vector<int> far;
  for (const auto& [host, ranks] : by_host) {
    if (ranks.size() != near.size())
      throw Error("--calibrate needs as many ranks on each host; start it so");
    far.push_back(ranks[place]);
  }

  // The rates are those that are reached, so no efficiency is left to apply.
  Hardware hardware = load_hardware(is_gpu ? "h100" : "cpu");
  const CostModel preset = cost_model_of(hardware);
  const Calibration measure(bench);
  hardware.name = "calibrated";
  hardware.efficiency = hardware.product_rate = 1;
  hardware.ranks_per_host = static_cast<int>(near.size());
  if (!is_gpu)
    hardware.memory_bytes =
        sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE) / hardware.ranks_per_host;
  hardware.half_flops = measure.product_flops(DType::bfloat16);
  hardware.float32_flops = measure.product_flops(DType::float32);
  hardware.float64_flops = measure.product_flops(DType::float64);
  hardware.attention_rate = is_gpu
                                ? measure.attention_flops(DType::bfloat16) / hardware.half_flops
                                : measure.attention_flops(DType::float32) / hardware.float32_flops;
  hardware.memory_bandwidth = measure.memory_bandwidth();
  hardware.kernel_latency = measure.kernel_latency();
  hardware.within_host = near.size() > 1 ? measure.link(near) : preset.within_host;
  hardware.between_hosts = far.size() > 1 ? measure.link(far) : preset.between_hosts;
  const auto note = [&](bool is_kept, const char* what) {
    if (is_kept && world.rank() == 0)
      fmt::print(stderr, "tessera-bench: {} is the preset's, and not measured\n", what);
  };
  note(near.size() == 1, "with one rank on a host, the link within it");
  note(far.size() == 1, "with one host, the link between hosts");
  note(is_gpu, "the GPU's memory_bytes");
  return hardware;
}

}  // namespace tessera::benchmarks
