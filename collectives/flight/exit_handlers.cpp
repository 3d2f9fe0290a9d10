// What runs in the signal handler here takes no lock and allocates nothing.

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <ctime>

#include <unistd.h>

#include "tessera/base/detail/format.h"
#include "tessera/collectives/detail/ending.h"
#include "tessera/collectives/flight/store.h"

namespace tessera::detail {
namespace {

constexpr std::array kSignals = {SIGTERM, SIGINT, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};

std::atomic<FlightStore*> current_store = nullptr;
std::atomic<bool> lingers = false;
std::atomic<pid_t> owner = 0;
std::array<struct sigaction, NSIG> handlers_before;
/// Other models of thread-local storage may allocate on first use.
[[gnu::tls_model("initial-exec")]] thread_local const RankThread* rank_thread = nullptr;

/// A child that the program has forked has a copy of the store, and is no rank.
FlightStore* own_store() {
  FlightStore* store = getpid() == owner ? current_store.load() : nullptr;
  return store != nullptr && !store->is_closed() ? store : nullptr;
}

/// In one piece, or a launcher may mix it with other lines.
void print(std::string_view start, std::string_view rest = {}) {
  std::array<char, 4096> line{};
  size_t length = start.copy(line.data(), line.size() - 1);
  length += rest.copy(&line[length], line.size() - 1 - length);
  line[length] = '\n';
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), length + 1);
}

void save_and_print(const FlightStore& store) {
  if (store.save().made_folder) print(store.hint());
}

void on_signal(int signal, siginfo_t* info, void* context) {
  const int errno_before = errno;
  const struct sigaction& before = handlers_before[signal];
  const bool has_handler = before.sa_handler != SIG_DFL;
  const bool is_request = signal == SIGTERM || signal == SIGINT;
  if (FlightStore* store = own_store()) {
    // A program that handles a request to end may well go on, to save a checkpoint.
    const bool may_go_on = is_request && has_handler;
    // A request is meant for the process, whichever thread gets it.
    if (!is_request && rank_thread) {
      rank_thread->take_blame(flight::Ending::signalled, signal, "crashed");
    }
    may_go_on ? store->note_outlived_signal(signal)
              : store->end_all(flight::Ending::signalled, signal);
    if (store->is_used() || lingers) save_and_print(*store);
    // Open MPI kills all ranks of a host as soon as one has exited.
    if (signal == SIGTERM && !has_handler && lingers) {
      const timespec grace{.tv_sec = 1, .tv_nsec = 0};
      nanosleep(&grace, nullptr);
    }
  }
  errno = errno_before;
  if (!has_handler || (before.sa_flags & SA_RESETHAND) != 0) std::signal(signal, SIG_DFL);
  if (!has_handler) {
    std::raise(signal);
  } else if ((before.sa_flags & SA_SIGINFO) != 0) {
    before.sa_sigaction(signal, info, context);
  } else {
    before.sa_handler(signal);
  }
}

void on_exit_call(int status, void* /*unused*/) {
  FlightStore* store = own_store();
  const bool leaves_simulated_ranks = store != nullptr && store->count() > 1 && rank_thread;
  if (store == nullptr || !(lingers || leaves_simulated_ranks)) return;
  if (leaves_simulated_ranks) {
    rank_thread->take_blame(flight::Ending::exited, 0,
                            "called exit, which ends all ranks; return from the program instead");
  }
  store->end_all(flight::Ending::exited);
  if (store->is_used() || lingers) save_and_print(*store);
  // The others have not finished, so this is no success. A launcher sees to that itself.
  if (leaves_simulated_ranks && status == 0) exit_now();
}

bool register_store(FlightStore& store) {
  FlightStore* none = nullptr;
  return current_store.compare_exchange_strong(none, &store);
}

}  // namespace

void record_outlived_signal(int signal) {
  FlightStore* store = own_store();
  if (store == nullptr) return;
  store->note_outlived_signal(signal);
  if (store->is_used() || lingers) save_and_print(*store);
}

ExitHandlers::ExitHandlers(FlightStore& store, bool has_peers)
    : is_registered_(register_store(store)) {
  if (!is_registered_) return;
  lingers = has_peers;
  owner = getpid();
  [[maybe_unused]] static const int registered = on_exit(on_exit_call, nullptr);
  for (const int signal : kSignals) {
    struct sigaction before {};
    sigaction(signal, nullptr, &before);
    // A program may have put ours back after an earlier launch, and it must not call itself.
    if (before.sa_handler == SIG_IGN || before.sa_sigaction == on_signal) continue;
    handlers_before[signal] = before;
    struct sigaction ours = before;
    ours.sa_sigaction = on_signal;
    ours.sa_flags = (before.sa_flags & (SA_RESTART | SA_NODEFER)) | SA_SIGINFO | SA_ONSTACK;
    sigaction(signal, &ours, nullptr);
  }
}

ExitHandlers::~ExitHandlers() {
  if (!is_registered_) return;
  for (const int signal : kSignals) {
    struct sigaction now {};
    sigaction(signal, nullptr, &now);
    // The program may have put in its own meanwhile.
    if (now.sa_sigaction == on_signal) sigaction(signal, &handlers_before[signal], nullptr);
  }
  current_store = nullptr;
}

RankThread::RankThread(FlightStore& store, int rank) : store_(store), rank_(rank) {
  if (own_store() != &store) return;
  subject_ = text("{}: rank {} ", program_invocation_short_name, rank);
  rank_thread = this;
  stack_t stack{};
  if (sigaltstack(nullptr, &stack) != 0 || (stack.ss_flags & SS_DISABLE) == 0) return;
  // With room for the handler that runs next, which may print a backtrace.
  constexpr size_t kBytes = size_t{64} << 10;
  signal_stack_.resize(kBytes);
  stack = {.ss_sp = signal_stack_.data(), .ss_flags = 0, .ss_size = kBytes};
  sigaltstack(&stack, nullptr);
}

RankThread::~RankThread() {
  if (rank_thread == this) rank_thread = nullptr;
  stack_t stack{};
  if (signal_stack_.empty() || sigaltstack(nullptr, &stack) != 0) return;
  // The program may have put in its own meanwhile.
  if (stack.ss_sp != signal_stack_.data()) return;
  stack.ss_flags = SS_DISABLE;
  sigaltstack(&stack, nullptr);
}

void RankThread::take_blame(flight::Ending ending, int signal, std::string_view event) const {
  store_.log(rank_).end(ending, {}, signal);
  store_.end_all(flight::Ending::stopped);
  if (store_.count() > 1) print(subject_, event);
}

}  // namespace tessera::detail
