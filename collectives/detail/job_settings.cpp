#include "tessera/collectives/detail/job_settings.h"

#include <cstdlib>

#include "tessera/base/detail/settings.h"
#include "tessera/collectives/checks.h"
#include "tessera/collectives/simulate.h"
#include "tessera/placements/hardware.h"

namespace tessera::detail {
namespace {

PartLimits part_limits() {
  if (const auto set = integer_setting("TESSERA_PIECE_BYTES", 1, int64_t{1} << 30))
    return {*set, *set};
  // A part stays in the second-level cache between arriving and being reduced. Between hosts each
  // round costs a handshake, which matters more.
  return {256 << 10, 1 << 20};
}

}  // namespace

double timeout_seconds() { return seconds_setting("TESSERA_TIMEOUT").value_or(600); }

JobSettings::JobSettings()
    : ranks(static_cast<int>(integer_setting("TESSERA_RANKS", 1, kMaxSimulatedRanks).value_or(1))),
      timeout(timeout_seconds()),
      piece_bytes(part_limits()),
      shared_memory(switch_setting("TESSERA_SHARED_MEMORY").value_or(true)),
      nccl{switch_setting("TESSERA_USE_NCCL").value_or(true),
           switch_setting("TESSERA_CHECK_NCCL").value_or(false),
           switch_setting("TESSERA_NCCL_SUMS").value_or(true)} {
  if (const char* folder = std::getenv("TESSERA_FLIGHT_DIR")) flight_folder = folder;
  checks_from_settings();
  hardware_setting();
  for (const char* name : {"TESSERA_CUDA_CACHE", "TESSERA_ALLOW_TF32", "TESSERA_FUSED_ATTENTION"})
    switch_setting(name);
}

}  // namespace tessera::detail
