// Tessera's all-reduce and MPI's own, in turns on the same ranks.

#include <algorithm>
#include <chrono>

#include <fmt/format.h>
#include <mpi.h>

#include "tessera/collectives/launcher.h"

#include "benchmarks/workloads.h"
#include "tools/common/command_line.h"

namespace tessera::benchmarks {
namespace {

constexpr std::string_view kName = "all_reduce_beside_mpi";
constexpr int kRounds = 15;

/// The seconds for each of `calls`, on the slowest rank.
double seconds_for_each(int calls, const std::function<void()>& work) {
  MPI_Barrier(MPI_COMM_WORLD);
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) work();
  double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds / calls;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Prints the line for one size, and gives Tessera's seconds.
double compare_at(const Communicator& group, int64_t bytes) {
  const Tensor x = Tensor::full({bytes / 4}, group.rank() + 1);
  Tensor ours;
  Tensor theirs = Tensor::zeros(x.shape());
  const auto with_tessera = [&] {
    ours = {};
    ours = group.all_reduce(x).wait();
  };
  const auto with_mpi = [&] {
    MPI_Allreduce(x.bytes(), theirs.mutable_bytes(), static_cast<int>(x.numel()), MPI_FLOAT,
                  MPI_SUM, MPI_COMM_WORLD);
  };
  with_tessera();
  with_mpi();
  if (!identical(ours, theirs)) throw Error(fmt::format("{}: the two sums differ", kName));
  const auto calls = static_cast<int>(std::clamp<int64_t>((int64_t{4} << 20) / bytes, 2, 30));
  std::vector<double> own;
  std::vector<double> other;
  for (int round = 0; round < kRounds; ++round) {
    own.push_back(seconds_for_each(calls, with_tessera));
    other.push_back(seconds_for_each(calls, with_mpi));
  }
  if (group.rank() == 0) {
    tools::print_now(fmt::format(
        "{{\"bytes\": {}, \"seconds\": {:.3g}, \"mpi_seconds\": {:.3g}, \"ratio\": {:.2f}}}\n",
        bytes, median(own), median(other), median(own) / median(other)));
  }
  return median(own);
}

Result all_reduce_beside_mpi(const Bench& bench) {
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0 || bench.device != Device::cpu) {
    throw Error(fmt::format("{} compares CPUs under MPI; start it with mpirun", kName));
  }
  Result total{0};
  for (int64_t bytes = 4 << 10; bytes <= 16 << 20; bytes *= 2) {
    total.seconds += compare_at(bench.world.communicator(), bytes);
    total.work += static_cast<double>(2 * bytes * bench.world.size());
  }
  return total;
}

}  // namespace

Workloads collective_workloads() { return {{std::string(kName), all_reduce_beside_mpi}}; }

std::shared_ptr<void> start_mpi_if_needed(int argc, char** argv) {
  const auto calls_mpi = [](std::string_view name) { return name.ends_with("_mpi"); };
  if (!find_launcher() || std::none_of(argv, argv + argc, calls_mpi)) return nullptr;
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  return {nullptr, [](void*) { MPI_Finalize(); }};
}

}  // namespace tessera::benchmarks
