// tessera-bench NAME...: prints a line of JSON for each workload.

#include <fmt/format.h>

#include "tessera/checkpoint/detail/atomic_file.h"

#include "benchmarks/workloads.h"
#include "tools/common/command_line.h"

namespace tessera::benchmarks {
namespace {

Workloads all_workloads() {
  Workloads all;
  for (const auto family : {attention_workloads, collective_workloads, engine_workloads,
                            expert_workloads, field_workloads, floor_workloads, graph_workloads,
                            indexing_workloads, model_workloads, redistribution_workloads}) {
    all.merge(family());
  }
  return all;
}

std::string usage(const Workloads& workloads) {
  std::string text =
      "Start it with `mpirun -n 2`: alone it has one rank, and nothing is communicated.\n"
      "But first_plan, simulate, their floors, floor_swap, plan_transposition and those\n"
      "that end in one_rank need no launcher.\n";
  int count = 0;
  for (const auto& [name, workload] : workloads)
    text += fmt::format("{}  {:24}", count++ % 3 == 0 ? "\n" : "", name);
  return text;
}

void run(const Bench& bench, const Workloads& workloads, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    release_cached_memory();
    reset_peak_memory();
    const Result result = workloads.at(name)(bench);
    if (bench.world.rank() != 0) continue;
    tools::print_now(fmt::format(
        "{{\"name\": \"{}\", \"ranks\": {}, \"seconds\": {}, \"work\": {}, \"peak_bytes\": {}}}\n",
        name, bench.world.size(), result.seconds, result.work,
        memory_stats(bench.device).peak_bytes));
  }
}

void write_calibration(const Bench& bench, const std::string& path) {
  const std::string text = to_json(calibrate(bench));
  tools::check_on_every_rank(bench.world, [&] {
    if (bench.world.rank() == 0)
      path.empty() ? tools::print_now(text) : detail::write_atomically(path, text);
  });
}

}  // namespace
}  // namespace tessera::benchmarks

int main(int argc, char** argv) {
  using namespace tessera;
  const benchmarks::Workloads workloads = benchmarks::all_workloads();
  const std::shared_ptr<void> mpi = benchmarks::start_mpi_if_needed(argc, argv);
  std::vector<std::string> names;
  std::string device_name = "cpu";
  std::vector<std::string> choices;
  for (const auto& [name, workload] : workloads) choices.push_back(name);
  tools::FlagParser flags("Times workloads, and prints the median seconds of each.",
                          benchmarks::usage(workloads));
  flags.add_choices("names", names, "The workloads", choices);
  flags.add_text("--device", device_name, "cpu or cuda");
  std::string hardware_file;
  flags.add_optional_path(
      "--calibrate", hardware_file,
      "Measure this machine, and write a hardware file there or to the standard output");
  const auto check = [&] {
    if (names.empty() != flags.was_given("--calibrate"))
      throw Error("give either names of workloads or --calibrate; see --help");
    return 0;
  };
  return tools::run_with_flags(flags, argc, argv, check, [&](World& world) {
    const benchmarks::Bench bench{world, parse_device(device_name)};
    names.empty() ? benchmarks::write_calibration(bench, hardware_file)
                  : benchmarks::run(bench, workloads, names);
  });
}
