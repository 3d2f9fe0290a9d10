// tessera-bench NAME...: prints {"name": NAME, "seconds": median} for each workload.

#include <map>

#include <fmt/format.h>

#include "benchmarks/workloads.h"
#include "examples/common/command_line.h"

int main(int argc, char** argv) {
  using namespace tessera;
  using namespace tessera::benchmarks;
  const std::map<std::string, double (*)(World&)> workloads = {
      {"dispatch", dispatch},
      {"all_reduce_4k", all_reduce_4k},
      {"all_reduce_16m", all_reduce_16m},
      {"reduce_scatter_16m", reduce_scatter_16m},
      {"all_gather_16m", all_gather_16m},
      {"all_to_all_16m", all_to_all_16m},
      {"attention", causal_attention},
      {"train_tp", train_tp},
      {"train_fsdp", train_fsdp},
      {"decode", decode},
      {"plan_transposition", plan_transposition},
  };
  const std::vector<std::string> names(argv + 1, argv + argc);
  return launch(argc, argv, [&](World& world) {
    const auto unknown = std::find_if(names.begin(), names.end(), [&](const std::string& name) {
      return !workloads.contains(name);
    });
    if (names.empty() || unknown != names.end()) {
      std::string message =
          names.empty() ? "name a workload:" : fmt::format("\"{}\" is no workload; use", *unknown);
      for (const auto& [name, run] : workloads) message += " " + name;
      throw Error(message);
    }
    for (const std::string& name : names) {
      const double seconds = workloads.at(name)(world);
      if (world.rank() == 0) {
        examples::print_now(fmt::format("{{\"name\": \"{}\", \"seconds\": {}}}\n", name, seconds));
      }
    }
  });
}
