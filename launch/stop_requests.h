#pragma once

#include <cstdint>
#include <memory>

#include "tessera/collectives/world.h"

namespace tessera::preemption {

/// What `launch` returns when the program ends after a stop was agreed. It is `EX_TEMPFAIL`, which
/// asks to be started again later.
constexpr int kStoppedStatus = 75;

/// While it lives, SIGTERM and SIGUSR1 do not end the process, but ask the whole job to stop. All
/// ranks make one just before their first step.
class StopRequests {
 public:
  /// `steps_done` is the step that the program has resumed from.
  explicit StopRequests(const World& world, int64_t steps_done = 0);
  StopRequests(const StopRequests&) = delete;
  StopRequests& operator=(const StopRequests&) = delete;
  ~StopRequests();

  /// Asks for a stop from this rank, as a signal would. Any thread may call it.
  void request();

  /// All ranks call it at the end of each step, and get the same answer. A request to any of them
  /// makes it true from the second call after it, since each call starts a vote in the background
  /// and reads the one before. `step` goes into the flight record, for `tessera-run`.
  [[nodiscard]] bool is_agreed_after(int64_t step);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera::preemption
