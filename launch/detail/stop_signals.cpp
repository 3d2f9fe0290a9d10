#include "tessera/launch/detail/stop_signals.h"

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <utility>

#include <unistd.h>

#include "tessera/collectives/flight/store.h"

namespace tessera::detail {
namespace {

constexpr std::array kStopSignals = {SIGTERM, SIGUSR1};

std::atomic<bool> stop_signal_has_come = false;
std::atomic<pid_t> stopping_process = 0;
std::atomic<int64_t> agreed_stops = 0;
/// It guards the next three.
std::mutex stop_signals_mutex;
int stop_signals_users = 0;
int64_t stops_answered = 0;
std::array<struct sigaction, kStopSignals.size()> actions_before;

void on_stop_signal(int signal);

bool is_stop_handler_first(int signal) {
  struct sigaction now {};
  sigaction(signal, nullptr, &now);
  return now.sa_handler == on_stop_signal;
}

void on_stop_signal(int signal) {
  const int errno_before = errno;
  if (getpid() != stopping_process) {
    // A child that the program has forked is no rank, and would never stop.
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
  stop_signal_has_come = true;
  // Where the flight recorder's handler is the first, it has done this already.
  if (signal == SIGTERM && is_stop_handler_first(signal)) record_outlived_signal(signal);
  errno = errno_before;
}

}  // namespace

StopSignals::StopSignals() {
  const std::lock_guard lock(stop_signals_mutex);
  if (stop_signals_users++ > 0) return;
  // A signal that came too late for the last user is still a request to this one.
  if (std::exchange(stops_answered, agreed_stops) != agreed_stops) stop_signal_has_come = false;
  stopping_process = getpid();
  struct sigaction ours {};
  ours.sa_handler = on_stop_signal;
  ours.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kStopSignals.size(); ++i) {
    sigaction(kStopSignals[i], &ours, &actions_before[i]);
  }
}

StopSignals::~StopSignals() {
  const std::lock_guard lock(stop_signals_mutex);
  if (--stop_signals_users > 0) return;
  for (size_t i = 0; i < kStopSignals.size(); ++i) {
    // The program may have put in its own meanwhile.
    if (is_stop_handler_first(kStopSignals[i])) {
      sigaction(kStopSignals[i], &actions_before[i], nullptr);
    }
  }
}

bool StopSignals::has_come() { return stop_signal_has_come; }

void note_agreed_stop() { ++agreed_stops; }

int64_t agreed_stop_count() { return agreed_stops; }

}  // namespace tessera::detail
