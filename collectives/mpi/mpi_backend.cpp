#include "tessera/collectives/mpi/mpi_backend.h"

#include "tessera/base/detail/format.h"

namespace tessera::detail {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

MpiBackend::MpiBackend(MPI_Comm comm, Hosts hosts, bool may_use_thread, std::string program_name)
    : hosts_(std::move(hosts)),
      transport_(comm),
      shutdown_(transport_, comm, std::move(program_name)) {
  MPI_Comm_rank(comm, &rank_);
  if (may_use_thread) thread_ = std::thread([this] { run_in_background(); });
}

MpiBackend::~MpiBackend() { stop_thread(); }

MpiBackend::Lock MpiBackend::enter() {
  Lock lock(mutex_);
  if (closed_) {
    fail(
        "a mesh, tensor or group communicates after launch has returned; keep it inside the "
        "program");
  }
  return lock;
}

std::shared_ptr<Request> MpiBackend::start(const Ticket& ticket, Collective collective) {
  std::shared_ptr<Operation> operation = engine_.prepare(ticket, std::move(collective));
  const Lock lock = enter();
  try {
    engine_.start(operation);
  } catch (const std::exception& error) {
    shutdown_.fail(error.what());
  }
  ++started_;
  if (std::exchange(dozing_, false)) alarm_.notify_one();
  return operation;
}

bool MpiBackend::poll() {
  try {
    return transport_.poll(engine_);
  } catch (const std::exception& error) {
    shutdown_.fail(error.what());
  }
}

template <class IsOver, class Describe>
void MpiBackend::poll_until(const IsOver& is_over, const Describe& describe) {
  const bool crowded = hosts_.cores < 1;
  const auto start = Clock::now();
  auto last_progress = start;
  for (int64_t idle = 0; !is_over(); ++idle) {
    if (poll()) idle = 0;
    if (!crowded && idle % 64 != 63) continue;
    const auto now = Clock::now();
    if (idle < 64) last_progress = now;
    if (now - last_progress > 10ms) {
      shutdown_.heed_notices();
      std::this_thread::sleep_for(100us);
    } else if (idle > 0) {
      std::this_thread::yield();
    }
    if (std::chrono::duration<double>(now - start).count() > timeout_) {
      shutdown_.fail(
          text("rank {} gave up after {} s (TESSERA_TIMEOUT) in {}", rank_, timeout_, describe()));
    }
  }
}

void MpiBackend::wait(Request& request) {
  const auto& operation = static_cast<Operation&>(request);
  const Lock lock = enter();
  poll_until([&] { return operation.done(); }, [&] { return operation.describe_wait(); });
}

bool MpiBackend::done(Request& request) {
  const auto& operation = static_cast<Operation&>(request);
  const Lock lock = enter();
  // A loop that polls keeps the thread from the lock, so this does its work.
  if (operation.done() || poll()) return operation.done();
  shutdown_.heed_notices();
  if (operation.seconds_since_start() > timeout_) {
    shutdown_.fail(text("rank {} has polled {} for over {} s (TESSERA_TIMEOUT)", rank_,
                        operation.describe_wait(), timeout_));
  }
  return false;
}

void MpiBackend::run_in_background() {
  // Waking the thread for each collective would cost more than a small one takes. So it looks in
  // every millisecond while the rank communicates, and more often only if it finds work.
  Lock lock(mutex_);
  uint64_t seen = 0;
  auto last_start = Clock::now();
  while (!closed_) {
    while (poll()) {
    }
    shutdown_.heed_notices();
    if (std::exchange(seen, started_) != started_) last_start = Clock::now();
    const auto quiet = Clock::now() - last_start;
    const bool has_work = transport_.busy() || engine_.unfinished();
    dozing_ = !has_work && quiet > 100ms;
    alarm_.wait_for(lock, dozing_ ? 50ms : has_work && quiet < 1s ? 50us : 1000us);
  }
}

void MpiBackend::drain() {
  const Lock lock = enter();
  poll_until([&] { return !engine_.unfinished() && !transport_.busy(); },
             [&] {
               const auto operation = engine_.unfinished();
               return operation ? operation->describe_wait() : "sending its last messages";
             });
}

void MpiBackend::check_mail() {
  const Lock lock = enter();
  if (const auto fault = engine_.unclaimed_mail(rank_)) shutdown_.fail(*fault);
}

void MpiBackend::close() {
  drain();
  stop_thread();
  transport_.close();
}

void MpiBackend::stop_thread() {
  Lock lock(mutex_);
  closed_ = true;
  lock.unlock();
  alarm_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void MpiBackend::fail_job(const std::string& cause) {
  const Lock lock(mutex_);
  shutdown_.fail(cause);
}

}  // namespace tessera::detail
