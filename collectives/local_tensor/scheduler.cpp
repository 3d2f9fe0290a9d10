#include "tessera/collectives/local_tensor/scheduler.h"

namespace tessera::detail {

namespace {

/// A thread that took the core from the one that woke it would have to give it back, only for that
/// one to fall asleep. Batch threads wait instead, and have the same share of the cores.
void wake_without_preempting() {
  const sched_param no_priority{};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &no_priority);
}

}  // namespace

Scheduler::Scheduler(int ranks, const SimulateOptions& options)
    : schedule_(options.schedule), random_(options.seed), ranks_(ranks) {
  for (int rank = 0; rank < ranks; ++rank) ready_.push_back(rank);
}

void Scheduler::leave(int rank, State state) {
  ranks_[rank].state = state;
  --running_;
  if (state == State::ready) ready_.push_back(rank);
  if (state == State::blocked) ++blocked_;
}

void Scheduler::wake(int rank) {
  if (ranks_[rank].state != State::blocked) return;
  ranks_[rank].state = State::ready;
  --blocked_;
  ready_.push_back(rank);
}

Scheduler::Rank* Scheduler::choose() {
  if (ready_.empty() || (running_ > 0 && schedule_ != Schedule::parallel)) return nullptr;
  if (schedule_ == Schedule::seeded) std::swap(ready_.front(), ready_[random_() % ready_.size()]);
  Rank& next = ranks_[ready_.front()];
  ready_.pop_front();
  next.state = State::running;
  ++running_;
  return &next;
}

void Scheduler::dispatch() {
  while (Rank* next = choose()) sem_post(&next->turn);
}

// Left to itself the system picks an idle core, which must wake up and has cold caches.
void Scheduler::wake_on_this_core(Rank& next) {
  const int core = sched_getcpu();
  cpu_set_t own;
  if (!next.thread || core < 0 || pthread_getaffinity_np(*next.thread, sizeof own, &own) != 0 ||
      !CPU_ISSET(core, &own)) {
    return;
  }
  cpu_set_t here;
  CPU_ZERO(&here);
  CPU_SET(core, &here);
  if (pthread_setaffinity_np(*next.thread, sizeof here, &here) == 0) next.own_cores = own;
}

void Scheduler::wait_for_turn(int rank, Lock& lock) {
  Rank& own = ranks_[rank];
  if (!own.thread && schedule_ != Schedule::parallel) wake_without_preempting();
  own.thread = pthread_self();
  Rank* next = choose();
  dispatch();
  if (next && next != &own && schedule_ != Schedule::parallel) wake_on_this_core(*next);
  // The next one would wake only to wait for the lock.
  lock.unlock();
  if (next) sem_post(&next->turn);
  while (sem_wait(&own.turn) != 0) {
  }
  lock.lock();
  // The program never runs bound, so it and the threads that it starts can use every core.
  if (const std::optional<cpu_set_t> cores = std::exchange(own.own_cores, {})) {
    sched_setaffinity(0, sizeof *cores, &*cores);
  }
}

}  // namespace tessera::detail
