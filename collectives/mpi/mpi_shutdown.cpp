#include "tessera/collectives/mpi/mpi_shutdown.h"

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <thread>

namespace tessera::detail {
namespace {

using namespace std::chrono_literals;
using Kind = MpiTransport::Notice::Kind;

/// Calls `is_over` until it says so or the time has passed.
template <class IsOver>
bool keep_trying(std::chrono::milliseconds patience, const IsOver& is_over) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!is_over()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

void flush_output() {
  std::cout.flush();
  std::fflush(nullptr);
}

/// MPI_Finalize would wait for the others, and destructors might too.
[[noreturn]] void exit_now() {
  flush_output();
  std::_Exit(1);
}

}  // namespace

Shutdown::Shutdown(MpiTransport& transport, MPI_Comm comm, std::string program_name)
    : transport_(transport), comm_(comm), program_name_(std::move(program_name)) {
  MPI_Comm_rank(comm, &rank_);
  MPI_Comm_size(comm, &size_);
}

void Shutdown::fail(const std::string& cause) {
  if (rank_ == 0) stop_all(cause);
  transport_.send_notice(0, Kind::failed, cause);
  // Rank 0 may itself be stuck. Higher ranks wait longer, so that only one of them speaks.
  keep_trying(2s + 250ms * std::min(rank_, 16), [this] {
    heed_notices();
    return false;
  });
  announce(cause);
  abort();
}

void Shutdown::heed_notices() {
  const auto notice = transport_.receive_notice();
  if (!notice) return;
  if (rank_ == 0 && notice->kind == Kind::failed) stop_all(notice->text);
  flush_output();
  transport_.send_notice(0, Kind::stopped);
  // A launcher kills the rest when one rank exits; this lets them get here and the notice leave.
  keep_trying(100ms, [this] { return transport_.receive_notice().has_value(); });
  exit_now();
}

void Shutdown::stop_all(const std::string& cause) {
  // A launcher wakes a suspended rank to kill it, by which time another one has spoken.
  const bool too_late = keep_trying(10ms, [this] {
    while (const auto notice = transport_.receive_notice()) {
      if (notice->kind == Kind::stop) return true;
    }
    return false;
  });
  if (too_late) exit_now();
  announce(cause);
  int running = size_ - 1;
  const bool all_stopped = keep_trying(1s, [&] {
    while (const auto notice = transport_.receive_notice()) {
      running -= notice->kind == Kind::stopped ? 1 : 0;
    }
    return running == 0;
  });
  if (!all_stopped) abort();
  exit_now();
}

void Shutdown::announce(const std::string& cause) {
  flush_output();
  std::fprintf(stderr, "%s: %s\n", program_name_.c_str(), cause.c_str());
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_) transport_.send_notice(rank, Kind::stop);
  }
}

void Shutdown::abort() const {
  MPI_Abort(comm_, 1);
  exit_now();
}

}  // namespace tessera::detail
