#pragma once

// Signals and the exit status belong to the process, so simulated ranks share all of this.

#include <cstdint>

#include "tessera/collectives/world.h"

namespace tessera::detail {

/// While any of these lives, SIGTERM and SIGUSR1 are only noted.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  /// Whether either has come since the first of the living ones was made.
  static bool has_come();
};

void note_agreed_stop();
/// It grows whenever a rank of this process agrees to stop.
int64_t agreed_stop_count();

/// Tells whoever reads the rank's flight record that SIGUSR1 is a request.
void note_takes_stop_requests(const World& world);

}  // namespace tessera::detail
