#include "tessera/collectives/mpi/mpi_shutdown.h"

#include <thread>

#include "tessera/base/detail/format.h"
#include "tessera/collectives/detail/ending.h"
#include "tessera/collectives/detail/watchdog.h"
#include "tessera/collectives/flight/diagnosis.h"

namespace tessera::detail {
namespace {

using namespace std::chrono_literals;
using flight::Ending;
using Kind = Notice::Kind;

/// Short enough for MPI to send without waiting for the receiver.
constexpr size_t kLongestCause = 3000;
constexpr int kEntriesInAnswer = 64;
constexpr auto kTimeToAnswer = 2s;

/// Hands notices to `is_last` until it says so or the time has passed.
template <class IsLast>
bool listen(Notices& notices, std::chrono::milliseconds patience, const IsLast& is_last) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (std::chrono::steady_clock::now() < deadline) {
    if (const std::optional<Notice> notice = notices.receive()) {
      if (is_last(*notice)) return true;
    } else {
      std::this_thread::sleep_for(200us);
    }
  }
  return false;
}

}  // namespace

Shutdown::Shutdown(Notices& notices, FlightStore& store, MPI_Comm comm, std::string program_name)
    : notices_(notices), store_(store), comm_(comm), program_name_(std::move(program_name)) {
  MPI_Comm_rank(comm, &rank_);
  MPI_Comm_size(comm, &size_);
}

Failure Shutdown::record_failure(const Failure& failure) {
  const std::lock_guard lock(first_failure_mutex_);
  if (!first_failure_) first_failure_ = failure;
  return *first_failure_;
}

void Shutdown::abort_if_failed() {
  std::unique_lock lock(first_failure_mutex_);
  const std::optional<Failure> failure = first_failure_;
  lock.unlock();
  if (failure) fail(*failure);
}

void Shutdown::fail(const Failure& latest) {
  const Failure failure = record_failure(latest);
  store_.log(rank_).end(failure.is_timeout ? Ending::timed_out : Ending::failed, failure.cause);
  const Kind kind = failure.is_timeout ? Kind::timed_out
                    : store_.is_used() ? Kind::failed
                                       : Kind::refused;
  if (rank_ != 0) {
    notices_.send(0, kind, failure.cause.substr(0, kLongestCause));
    // Higher ranks wait longer, so that only one speaks. A question shows that one is about to.
    const auto patience = kTimeToAnswer + 1s + 250ms * std::min(rank_, 16);
    while (listen(notices_, patience, [this](const Notice& notice) {
      heed(notice);
      return notice.kind == Kind::where;
    })) {
    }
  }
  speak({kind, rank_, failure.cause});
}

void Shutdown::heed(const Notice& notice) {
  if (notice.is_stop()) obey(notice);
  if (notice.kind == Kind::where) {
    notices_.send(notice.source, Kind::here, store_.log(rank_).image(kEntriesInAnswer));
  }
  if (notice.kind <= Kind::timed_out) speak(notice);
}

void Shutdown::obey(const Notice& order) {
  store_.end_all(Ending::stopped);
  if (order.kind == Kind::stop) store_.save();
  store_.close();
  flush_output();
  notices_.send(order.source, Kind::stopped);
  // A launcher kills the rest when one rank exits, so the speaker goes first.
  listen(notices_, 2 * kTimeToAnswer,
         [](const Notice& notice) { return notice.kind == Kind::stopped; });
  exit_now();
}

std::optional<std::string> Shutdown::inquire() {
  FlightRecords records;
  records.add(store_.log(rank_).image(kEntriesInAnswer), "the own record");
  tell_all(Kind::where);
  bool yields = false;
  listen(notices_, kTimeToAnswer, [&](const Notice& notice) {
    if (notice.kind == Kind::here) records.add(notice.text, "an answer");
    if (notice.kind == Kind::where || notice.is_stop()) heed(notice);
    yields = notice.kind == Kind::where && notice.source < rank_;
    return yields || std::ssize(records.ranks) == size_;
  });
  if (yields) return std::nullopt;
  return find_cause(records, Evidence::answers);
}

void Shutdown::speak(const Notice& report) {
  store_.end_all(Ending::stopped);
  const auto obey_orders = [this](const Notice& notice) {
    if (notice.kind == Kind::where || notice.is_stop()) heed(notice);
    return false;
  };
  // A launcher wakes a suspended rank to kill it, by which time another one has spoken.
  listen(notices_, 10ms, obey_orders);
  std::string message = report.text;
  if (report.kind == Kind::timed_out) {
    const std::optional<std::string> finding = inquire();
    if (finding) message += "\n  " + *finding;
    if (!finding) listen(notices_, 2 * kTimeToAnswer, obey_orders);
  }
  const bool saves = report.kind != Kind::refused;
  if (saves) message += "\n  " + store_.save_and_describe();
  store_.close();
  print_failure(program_name_, message);
  tell_all(saves ? Kind::stop : Kind::stop_unsaved);
  int running = size_ - 1;
  const auto is_last = [&](const Notice& notice) {
    return notice.kind == Kind::stopped && --running == 0;
  };
  if (running > 0 && !listen(notices_, kTimeToAnswer, is_last)) {
    // It waits for the launcher, which may be out of reach.
    const Watchdog deadline(5, exit_now);
    MPI_Abort(comm_, 1);
  }
  tell_all(Kind::stopped);
  listen(notices_, 20ms, [](const Notice&) { return false; });
  exit_now();
}

void Shutdown::tell_all(Kind kind) {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_) notices_.send(rank, kind);
  }
}

}  // namespace tessera::detail
