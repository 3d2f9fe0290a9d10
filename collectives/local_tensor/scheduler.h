#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <random>
#include <vector>

#include <pthread.h>
#include <semaphore.h>

#include "tessera/collectives/simulate.h"

namespace tessera::detail {

/// Decides which simulated ranks run. Callers hold the simulation's lock.
class Scheduler {
 public:
  using Lock = std::unique_lock<std::mutex>;
  enum class State : uint8_t { ready, running, blocked, finished };

  /// All ranks start out ready.
  Scheduler(int ranks, const SimulateOptions& options);

  State state(int rank) const { return ranks_[rank].state; }
  /// Whether some ranks are blocked and none could wake them.
  bool deadlocked() const { return running_ == 0 && ready_.empty() && blocked_ > 0; }

  /// Takes a running rank off its core, into `state`.
  void leave(int rank, State state);
  /// Makes a blocked rank ready.
  void wake(int rank);
  /// Gives the free cores to ready ranks.
  void dispatch();
  /// Dispatches, and sleeps without the lock until `rank` has a core.
  void wait_for_turn(int rank, Lock& lock);

 private:
  struct Rank {
    Rank() { sem_init(&turn, 0, 0); }
    Rank(const Rank&) = delete;
    Rank& operator=(const Rank&) = delete;
    ~Rank() { sem_destroy(&turn); }

    State state = State::ready;
    sem_t turn{};
    /// Known from its first wait on.
    std::optional<pthread_t> thread;
    /// The cores that it may run on, while it is bound to one for waking.
    std::optional<cpu_set_t> own_cores;
  };

  /// The next rank to run, if one may.
  Rank* choose();
  static void wake_on_this_core(Rank& next);

  Schedule schedule_;
  std::mt19937_64 random_;
  std::vector<Rank> ranks_;
  std::deque<int> ready_;
  int running_ = 0;
  int blocked_ = 0;
};

}  // namespace tessera::detail
