#include "tessera/models/training.h"
#include "tessera/tessera.h"

#include "tests/support/decoders.h"
#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace models;

/// One rank's collectives, each as a line, and its peak.
struct Seen {
  std::vector<std::string> collectives;
  int64_t received_bytes = 0;
  int64_t peak_bytes = 0;
};

struct Job {
  std::string mesh;
  int ranks;
  StepOptions options = {.clip = 1};
  struct {
    double dropout = 0;
    bool recompute = false;
  } training = {};
};

Seen train_twice(World& world, const Job& job) {
  const Trace trace;
  const models::Decoder model(DecoderConfig{.vocabulary = 301,
                                            .layers = 3,
                                            .width = 72,
                                            .hidden = 150,
                                            .heads = 9,
                                            .kv_heads = 3,
                                            .dropout = job.training.dropout,
                                            .recompute = job.training.recompute});
  models::Trainer training =
      start_training(model, {world, parse_mesh_dims(job.mesh)}, job.options, 0);
  const Batch batch = next_token_batch(Tensor::full({5, 66}, 7, DType::int64));
  for (int step = 0; step < 2; ++step) training.step(batch);
  Seen seen{{}, trace.received_bytes(), memory_stats().peak_bytes};
  for (const Trace::Collective& each : trace.collectives()) {
    seen.collectives.push_back(each.name + " for " + each.serves + " in " + each.module +
                               " along " + each.mesh_dims + ": " +
                               std::to_string(each.received_bytes));
  }
  return seen;
}

DryRunReport on_cpu(int ranks, const std::function<void(World&)>& program, int rank = 0) {
  return dry_run(ranks, program, {rank, load_hardware("cpu")});
}

Hardware simple_hardware() {
  return {.name = "simple",
          .device = Device::cuda,
          .ranks_per_host = 4,
          .memory_bytes = 1 << 20,
          .memory_bandwidth = 1e18,
          .half_flops = 4e6,
          .float32_flops = 1e6,
          .float64_flops = 1,
          .within_host = {0, 1e6},
          .between_hosts = {0, 1e3}};
}

TEST_CASE("a dry run has a simulated run's collectives exactly, and its peak within 5%") {
  for (const Job& job : {Job{"dp=3", 3}, Job{"tp=4", 4}, Job{"fsdp=2,cp=2,tp=2", 8},
                         Job{"dp=2,fsdp=3", 6, {.bfloat16 = true}, {.recompute = true}},
                         Job{"cp=3,tp=2", 6, {.sequence_parallel = true}, {.dropout = 0.1}}}) {
    const auto program = [&](World& world) { return train_twice(world, job); };
    std::vector<Seen> real = simulate(job.ranks, program);
    // A rank that comes last to a collective frees its buffers at once, so the order matters.
    for (const uint64_t seed : {1, 2}) {
      const std::vector<Seen> other = simulate(job.ranks, program, {Schedule::seeded, seed});
      for (int rank = 0; rank < job.ranks; ++rank) {
        real[rank].peak_bytes = std::max(real[rank].peak_bytes, other[rank].peak_bytes);
      }
    }
    for (const int rank : {0, job.ranks - 1}) {
      INFO(job.mesh, ", rank ", rank);
      Seen dry;
      const DryRunReport report = on_cpu(
          job.ranks, [&](World& world) { dry = train_twice(world, job); }, rank);
      CHECK(dry.collectives == real[rank].collectives);
      CHECK(report.total.collectives == std::ssize(real[rank].collectives));
      CHECK(report.total.received_bytes == real[rank].received_bytes);
      CHECK(std::abs(report.peak.total() - real[rank].peak_bytes) <= real[rank].peak_bytes / 20);
      CHECK(report.steps == 2);
    }
  }
}

TEST_CASE("a dry run counts FLOPs, bytes and memory by module and by mesh dim") {
  const DryRunReport report = dry_run(4096, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", -1}, {"tp", 4}}, {.device = Device::cuda});
    nn::Sequential model;
    model.emplace_back<nn::Linear>(100, 4000, nn::LinearOptions{.bias = false});
    model.emplace_back<nn::Linear>(4000, 100, nn::LinearOptions{.bias = false});
    nn::parallelize(model, mesh["tp"], {{"0", nn::ColumnWise{}}, {"1", nn::RowWise{}}});
    nn::initialize(model, mesh);
    nn::AdamW optimizer(model.parameters());
    backward(sum(relu(model(randn({2048, 100}, mesh, {Shard(0), Replicate()})))));
    optimizer.step();
  });
  constexpr double kProduct = 2 * 2 * 100 * 1000;
  constexpr int64_t kWeights = 2 * 100 * 1000 * 4;
  CHECK(report.by_module.at("0").flops == 2 * kProduct);
  CHECK(report.by_module.at("1").flops == 3 * kProduct);
  CHECK(report.by_mesh_dim.at("tp").collectives == 1);
  CHECK(report.by_mesh_dim.at("tp").received_bytes == 2 * 800 * 3 / 4);
  CHECK(report.by_mesh_dim.at("dp").received_bytes == 2 * kWeights - 2 * kWeights / 1024);
  CHECK(report.peak.parameters == kWeights);
  // Each gradient, and its copy in the bucket or its sum.
  CHECK(report.peak.gradients == 2 * kWeights);
  CHECK(report.peak.optimizer == 2 * kWeights);
  CHECK(report.peak_by_module.at("1").optimizer == kWeights);
  CHECK(to_string(report).starts_with("Dry run of rank 0 of 4096 on h100\nOne step: about "));
}

TEST_CASE("attention's FLOPs follow its mask") {
  const auto flops = [](const AttentionOptions& options) {
    return dry_run(1,
                   [&](World& world) {
                     const DTensor x = zeros({2, 3, 10, 8}, DeviceMesh(world, {1}));
                     attention(x, x, x, options);
                   })
        .total.flops;
  };
  constexpr double kPair = 2 * 3 * 2 * 16;
  CHECK(flops({}) == 100 * kPair);
  CHECK(flops({.causal = true}) == 55 * kPair);
  CHECK(flops({.causal = true, .window = 2}) == 19 * kPair);
}

TEST_CASE("the estimate hides a collective behind computing, and prices each link") {
  const auto estimate = [](const std::vector<int>& ranks, bool overlaps) {
    const auto program = [&](World& world) {
      const DTensor x = zeros({50, 50}, DeviceMesh(world, {-1}));
      Work work =
          world.group(ranks).all_gather(Tensor::empty({100000}, DType::uint8, Device::meta));
      if (!overlaps) work.wait();
      matmul(x, x);
      work.wait();
    };
    return dry_run(8, program, {.hardware = simple_hardware()}).step.seconds();
  };
  CHECK(estimate({0, 1}, false) == doctest::Approx(0.25 + 0.1));
  CHECK(estimate({0, 1}, true) == doctest::Approx(0.25));
  CHECK(estimate({0, 4}, true) == doctest::Approx(100));
  // Rings bring a host the data of three ranks, through its two ports.
  CHECK(estimate({0, 1, 4, 5}, true) == doctest::Approx(150));
}

TEST_CASE("the estimate counts the rounds of each algorithm, and subtotals in float32") {
  const auto seconds = [](Device device, int ranks, const Link& link, DType dtype, bool scatters) {
    Hardware hardware = simple_hardware();
    hardware.device = device;
    hardware.within_host = hardware.between_hosts = link;
    const auto program = [&](World& world) {
      const Tensor x = Tensor::empty({1024}, dtype, Device::meta);
      const Communicator group = world.communicator();
      (scatters ? group.reduce_scatter(x) : group.all_reduce(x)).wait();
    };
    return dry_run(ranks, program, {.hardware = hardware}).total.communication_seconds;
  };
  const Link hops = {1, 1e18};
  // Five levels of four: up and down again, with one exchange at the top.
  CHECK(seconds(Device::cpu, 1024, hops, DType::float32, false) == doctest::Approx(9));
  CHECK(seconds(Device::cpu, 1024, hops, DType::float32, true) == doctest::Approx(5));
  // Three hops within a host and eight across, both ways; and a ring.
  CHECK(seconds(Device::cuda, 1024, hops, DType::float32, false) == doctest::Approx(22));
  CHECK(seconds(Device::cuda, 1024, hops, DType::float32, true) == doctest::Approx(1023));
  const Link bytes = {0, 1};
  CHECK(seconds(Device::cuda, 8, bytes, DType::bfloat16, true) == doctest::Approx(2 * 896));
  CHECK(seconds(Device::cuda, 16, bytes, DType::bfloat16, true) == doctest::Approx(4 * 960));
}

TEST_CASE("a rank is not charged for a mesh that it is not in") {
  const auto program = [](World& world) {
    const DTensor x = ones({64, 64}, DeviceMesh(world, {2}, {.ranks = {0, 1}}));
    matmul(x, x);
  };
  CHECK(on_cpu(4, program, 0).total.flops == 2 * 64 * 64 * 64);
  CHECK(on_cpu(4, program, 3).total.flops == 0);
  CHECK(on_cpu(4, program, 3).peak.total() == 0);
}

TEST_CASE("a dry run has no values, and says so") {
  dry_run(16, [](World& world) {
    CHECK(world.is_dry_run());
    const DeviceMesh mesh(world, {-1});
    CHECK_ERROR(sum(ones({3}, mesh)).item<float>(), "item", "no values", "is_dry_run()");
    CHECK_ERROR(ones({3}, mesh).local().to_vector<float>(), "no values", "dry run");
    CHECK_ERROR(world.communicator().all_reduce(iota({2})).wait().to_vector<float>(), "no values");
    CHECK(from_local(iota({2, 3}), mesh, {Shard(0)}).shape() == Shape{32, 3});
    CHECK(distribute_tensor(iota({40}), mesh, {Shard(0)}).local().shape() == Shape{3});
    world.communicator().barrier().wait();
  });
  simulate(1, [](World& world) { CHECK(!world.is_dry_run()); });
  CHECK_ERROR(dry_run(0, [](World&) {}), "0 ranks");
  CHECK_ERROR(dry_run(4, [](World&) {}, {.rank = 4}), "no rank 4");
  CHECK_ERROR(dry_run(4, [](World&) {}, {.hardware = {}}), "memory_bytes is 0");
}

TEST_CASE("ops that check their operands' values pass through a dry run") {
  dry_run(4, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const DTensor counts = randint(1, 9, {5, 7}, mesh, {Shard(1)});
    CHECK(floor_divide(counts, counts).shape() == Shape{5, 7});
    CHECK((counts % counts).shape() == Shape{5, 7});
    CHECK(multinomial(counts * 1.0, 2).shape() == Shape{5, 2});
  });
  const auto spread = [](World& world) {
    distribute_tensor({}, DeviceMesh(world, {-1}), {Shard(0)});
  };
  CHECK_ERROR(on_cpu(4, spread, 3), "a dry run of rank 3 cannot know what rank 0 passes");
}

TEST_CASE("a dry run resumes from a checkpoint's index, and writes nothing") {
  const TemporaryFolder folder;
  const std::string run = folder / "run";
  const auto program = [&](World& world) {
    const DeviceMesh mesh(world, {{"fsdp", -1}});
    const nn::Linear model(6, 40);
    nn::fully_shard(model, mesh);
    int64_t step = 0;
    CheckpointState state;
    state.add("model", model);
    state.add("step", step);
    if (world.is_dry_run()) {
      CHECK_ERROR(load_checkpoint(world, folder / "absent", state), "no checkpoint here");
      CHECK_ERROR(load_checkpoint(world, run, CheckpointState()), "no place for the tensor");
      load_checkpoint(world, run, state);
      CHECK(step == 7);
      CHECK(model.weight.stored().local().shape() == Shape{5, 6});
      export_safetensors(world, folder / "model.safetensors", model);
    } else {
      nn::initialize(model, mesh);
    }
    step += 7;
    save_checkpoint(world, run, state);
  };
  simulate(2, program);
  const std::string index = read_file(folder / "run/index.json");
  for (const int rank : {0, 7}) CHECK(on_cpu(8, program, rank).peak.parameters == 5 * 7 * 4);
  CHECK(read_file(folder / "run/index.json") == index);
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 1);
}

TEST_CASE("a dry run tells the size of the checkpoint that a real one writes") {
  const TemporaryFolder folder;
  const auto program = [&](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", -1}});
    std::string note = "a string";
    CheckpointState state;
    state.add("note", note);
    state.add("both", ones({50, 31}, mesh, {Shard(0), Shard(1)}));
    state.add("sliced", ones({100}, mesh["tp"], {Shard(0)}, {.dtype = DType::bfloat16}));
    state.add("pending", sum(ones({6, 9}, mesh, {Replicate(), Shard(0)}), 0));
    save_checkpoint(world, folder.path(), state);
  };
  const DryRunReport report = on_cpu(6, program, 4);
  simulate(6, program);
  int64_t bytes = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder.path())) {
    if (entry.is_regular_file()) bytes += entry.file_size();
  }
  CHECK(report.checkpoint_index_bytes == std::ssize(read_file(folder / "index.json")));
  CHECK(std::abs(report.checkpoint_bytes - bytes) < bytes / 10);
  CHECK(to_string(report).find("\nCheckpoint: ") != std::string::npos);
  CHECK(to_string(on_cpu(
                      6, [](World&) {}, 0))
            .find("Checkpoint") == std::string::npos);
}

TEST_CASE("a hardware file gives all figures, or changes a preset") {
  const TemporaryFolder folder;
  const auto load = [&](const std::string& text) {
    write_file(folder / "mine.json", text);
    return load_hardware(folder / "mine.json");
  };
  for (const std::string& name : hardware_presets()) {
    CHECK(to_json(load(to_json(load_hardware(name)))) == to_json(load_hardware(name)));
  }
  const Hardware mine = load(
      "\xef\xbb\xbf{\"version\": 1, // ours\r\n\"like\": \"a100\", \"memory_bytes\": 40e9}\r\n");
  CHECK((mine.name == "mine" && mine.memory_bytes == 40'000'000'000 && mine.half_flops == 312e12));

  CHECK_ERROR(load_hardware("h1000"), "h1000", "h100, h200, a100, cpu");
  CHECK_ERROR(load("{"), "mine.json", "not JSON");
  CHECK_ERROR(load("[]"), "one JSON object");
  CHECK_ERROR(load(R"({"like": "cpu"})"), "\"version\" is missing");
  CHECK_ERROR(load(R"({"version": 2})"), "\"version\" is 2");
  CHECK_ERROR(load(R"({"version": 1, "device": "cpu"})"), "lacks ranks_per_host, memory");
  CHECK_ERROR(load(R"({"version": 1, "like": "tpu"})"), "\"like\" is \"tpu\"");
  CHECK_ERROR(load(R"({"version": 1, "like": "cpu", "memroy": 1})"), "no key \"memroy\"");
  CHECK_ERROR(load(R"({"version": 1, "like": "cpu", "memory_bytes": "8 GB"})"),
              "\"memory_bytes\" is \"8 GB\"");
  CHECK_ERROR(load(R"({"version": 1, "like": "cpu", "ranks_per_host": 2.5})"), "whole number");
  CHECK_ERROR(load(R"({"version": 1, "like": "cpu", "efficiency": 70})"), "0.001 to 1");
  CHECK_ERROR(load(R"({"version": 1, "memory_bytes": 1, "memory_bytes": 2})"), "stands twice");
  CHECK_ERROR(load(std::string(100000, ' ')), "at most");
}

}  // namespace
}  // namespace tessera::testing
