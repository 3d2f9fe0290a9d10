#include "tessera/collectives/launcher.h"

#include <cstdlib>
#include <limits>
#include <string_view>

#include "tessera/base/detail/settings.h"

namespace tessera {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Whether Slurm set the variable `sign` for a step of one task. That is often a shell, whose
/// programs all inherit its variables, and MPI cannot start in them or can do so only once.
bool is_of_single_slurm_task(std::string_view sign) {
  if (variable("SLURM_STEP_NUM_TASKS") != "1") return false;
  if (sign == "PMI_SIZE") return variable("PMI_SIZE") == "1" && variable("MPI_LOCALNRANKS").empty();
  if (sign == "PMIX_RANK") return variable("PMIX_NAMESPACE").starts_with("slurm.");
  return sign == "SLURM_STEP_NUM_TASKS";
}

std::optional<Launcher> read_launcher() {
  struct Variables {
    const char* name;
    const char* sign;
    const char* rank;
    const char* size;
  };
  constexpr Variables kLaunchers[] = {
      {"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
      {"torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"},
      {"mpiexec", "PMI_SIZE", "PMI_RANK", "PMI_SIZE"},
      // MPICH's with -pmi-port, which does not tell the size.
      {"mpiexec", "PMI_PORT", "PMI_ID", "PMI_SIZE"},
      {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
      {"a PMIx launcher", "PMIX_RANK", "PMIX_RANK", "PMIX_SIZE"},
  };
  const auto number = [](const char* name) {
    return static_cast<int>(
        detail::integer_setting(name, 0, std::numeric_limits<int>::max()).value_or(0));
  };
  for (const Variables& known : kLaunchers) {
    if (std::getenv(known.sign) && !is_of_single_slurm_task(known.sign)) {
      return Launcher{known.name, number(known.rank), number(known.size)};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Launcher> find_launcher() {
  // Read once, since MPI_Init sets some of these variables itself.
  static const std::optional<Launcher> launcher = read_launcher();
  return launcher;
}

}  // namespace tessera
