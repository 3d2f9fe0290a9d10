#include <cstdlib>

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

/// The candidates and prices of a product whose operands must move, and of a plain pass.
std::string choices(World& world) {
  const DeviceMesh mesh(world, {-1}, {.device = Device::meta});
  const DTensor a = zeros({4096, 1024}, mesh, {Shard(0)}, {.dtype = DType::bfloat16});
  const DTensor b = zeros({1024, 512}, mesh, {Shard(0)}, {.dtype = DType::bfloat16});
  return explain([&] { (void)exp(matmul(a, b)); });
}

std::string simulated_choices(const std::function<void(World&)>& prepare) {
  std::string text;
  simulate(4, [&](World& world) {
    prepare(world);
    const std::string own = choices(world);
    if (world.rank() == 0) text = own;
  });
  return text;
}

TEST_CASE("the cpu preset gives the default prices") {
  const CostModel preset = cost_model_of(load_hardware("cpu"));
  const CostModel plain;
  for (const double rate : {preset.flops, preset.half_flops, preset.memory_bound_flops})
    CHECK(rate == plain.flops);
  for (const auto link : {&CostModel::within_host, &CostModel::between_hosts}) {
    CHECK((preset.*link).latency == (plain.*link).latency);
    CHECK((preset.*link).bandwidth == (plain.*link).bandwidth);
  }
}

TEST_CASE("cuda has a GPU's prices, with one rate for products and one for passes over memory") {
  const auto rate = [](double work, const std::vector<DType>& dtypes) {
    return detail::work_rate(cost_model(Device::cuda), work, dtypes);
  };
  using enum DType;
  CHECK(cost_model(Device::cuda).within_host.bandwidth == doctest::Approx(0.7 * 450e9));
  CHECK(rate(2, {bfloat16, bfloat16}) == doctest::Approx(0.85 * 0.7 * 989e12));
  CHECK(rate(2, {float32, bfloat16}) == doctest::Approx(0.85 * 0.7 * 67e12));
  CHECK(rate(16, {float32}) == doctest::Approx(2 * 0.7 * 3.35e12));
  CHECK(rate(2, {bfloat16, int64}) == rate(16, {float32}));
}

TEST_CASE("a dry run, a program and the setting plan alike for the same hardware") {
  const Hardware a100 = load_hardware("a100");
  std::string dry;
  dry_run(4, [&](World& world) { dry = choices(world); }, {.hardware = a100});
  CHECK(dry != simulated_choices([](World&) {}));
  CHECK(dry == simulated_choices([&](World& world) {
          choices(world);
          set_hardware(world, a100);
        }));
  setenv("TESSERA_HARDWARE", "a100", 1);
  const std::string by_setting =
      simulated_choices([](World&) { CHECK(cost_model().flops == CostModel().flops); });
  setenv("TESSERA_HARDWARE", "b9000", 1);
  CHECK_ERROR(simulated_choices([](World&) {}), "TESSERA_HARDWARE", "b9000");
  unsetenv("TESSERA_HARDWARE");
  CHECK(dry == by_setting);
}

TEST_CASE("a cost model that the user has set wins over the hardware") {
  const auto program = [](World& world) {
    set_cost_model({.flops = 123});
    set_hardware(world, load_hardware("h200"));
    for (const Device device : {Device::cpu, Device::cuda, Device::meta}) {
      CHECK(detail::work_rate(cost_model(device), 16, {}) == 123);
    }
  };
  simulate(2, program);
  dry_run(2, program);
  CHECK_ERROR(set_cost_model({.half_flops = -1}), "half_flops is -1");
}

RANKS_TEST("hardware that differs between ranks is refused") {
  on_ranks({3}, [](World& world) {
    CHECK_ERROR(set_hardware(world, load_hardware(world.rank() == 1 ? "a100" : "h100")),
                "set_hardware", "a100", "h100");
  });
}

}  // namespace
}  // namespace tessera::testing
