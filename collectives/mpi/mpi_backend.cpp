#include "tessera/collectives/mpi/mpi_backend.h"

#include "tessera/base/detail/format.h"
#include "tessera/collectives/detail/wait_clock.h"

namespace tessera::detail {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// What heads a reminder: the place of the send that is awaited.
using Place = std::array<uint64_t, 2>;

int rank_in(MPI_Comm comm) {
  int rank = 0;
  MPI_Comm_rank(comm, &rank);
  return rank;
}

}  // namespace

MpiBackend::MpiBackend(MpiJob job)
    : job_(std::move(job)), rank_(rank_in(job_.comm)), log_(job_.store->log(rank_)) {
  log_.claim_pages();
  if (job_.may_use_thread) thread_ = std::thread([this] { run_in_background(); });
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

std::shared_ptr<Request> MpiBackend::start(Ticket ticket, Collective&& collective) {
  std::shared_ptr<Operation> operation = engine_.prepare(std::move(ticket), std::move(collective));
  const Lock lock = enter();
  try {
    engine_.start(operation);
  } catch (const std::exception& error) {
    shutdown_.fail({error.what()});
  }
  ++started_;
  if (std::exchange(dozing_, false)) alarm_.notify_one();
  return operation;
}

bool MpiBackend::poll() {
  try {
    return transport_.poll(engine_);
  } catch (const std::exception& error) {
    shutdown_.fail({error.what()});
  }
}

template <class IsOver, class Awaited>
void MpiBackend::poll_until(const IsOver& is_over, const Awaited& awaited) {
  // A rank with a core of its own first spins, for about as long as a small collective takes.
  const int64_t spins = job_.hosts.cores < 1 ? 1 : 1024;
  // After so many seconds without progress it sleeps between polls.
  constexpr double kLively = 0.01;
  WaitClock clock;
  double waited = 0;
  double last_progress = 0;
  for (int64_t idle = 0; !is_over();) {
    if (poll()) {
      idle = 0;
      last_progress = waited;
      continue;
    }
    if (++idle % spins != 0 && waited - last_progress < kLively) continue;
    waited = clock.look();
    if (waited > job_.settings.timeout) time_out(awaited());
    if (waited - last_progress < kLively) {
      std::this_thread::yield();
      continue;
    }
    heed_notices();
    if (const Operation* operation = waited > 1 ? awaited() : nullptr) remind_sender(*operation);
    std::this_thread::sleep_for(100us);
  }
}

void MpiBackend::wait(Request& request) {
  const auto& operation = static_cast<Operation&>(request);
  const Lock lock = enter();
  operation.ticket().mark.advance(FlightEntry::State::awaited);
  poll_until([&] { return operation.done(); }, [&] { return &operation; });
}

bool MpiBackend::done(Request& request) {
  auto& operation = static_cast<Operation&>(request);
  const Lock lock = enter();
  // A loop that polls keeps the thread from the lock, so this does its work.
  if (operation.done() || poll()) return operation.done();
  heed_notices();
  const double seconds = operation.seconds_polled();
  if (seconds > job_.settings.timeout) time_out(&operation);
  if (seconds > 1) remind_sender(operation);
  return false;
}

bool MpiBackend::has_ended(Request& request) {
  const auto& operation = static_cast<Operation&>(request);
  const Lock lock = enter();
  if (!operation.done() && !poll()) heed_notices();
  return operation.done();
}

void MpiBackend::time_out(const Operation* operation) {
  if (operation) operation->ticket().mark.advance(FlightEntry::State::awaited);
  shutdown_.fail(
      {text("rank {} gave up after {} s (TESSERA_TIMEOUT) in {}", rank_, job_.settings.timeout,
            operation ? operation->describe() : "sending its last messages"),
       true});
}

void MpiBackend::remind_sender(const Operation& operation) {
  // In all else the rank that is waited for gets mail, by which it knows.
  if (operation.description().kind != CollectiveKind::receive) return;
  if (Clock::now() - last_reminder_ < 1s) return;
  last_reminder_ = Clock::now();
  const Place place = {operation.ticket().queue, operation.ticket().sequence};
  const std::string head(reinterpret_cast<const char*>(place.data()), sizeof place);
  for (const int sender : notices_.busy() ? std::vector<int>() : operation.awaited_ranks()) {
    notices_.send(sender, Notice::Kind::awaited, head + operation.describe());
  }
}

void MpiBackend::heed_notices() {
  shutdown_.abort_if_failed();
  while (const std::optional<Notice> notice = notices_.receive()) {
    shutdown_.heed(*notice);
    if (notice->kind != Notice::Kind::awaited || !has_returned_) continue;
    Place place{};
    notice->text.copy(reinterpret_cast<char*>(place.data()), sizeof place);
    const int64_t sent = log_.started(place[0]);
    if (sent >= 0 && static_cast<uint64_t>(sent) <= place[1]) {
      shutdown_.fail({text("rank {} ended without meeting the {} of rank {}", rank_,
                           notice->text.substr(sizeof place), notice->source)});
    }
  }
  if (const auto fault = has_returned_ ? engine_.unclaimed_mail(rank_) : std::nullopt) {
    shutdown_.fail({*fault});
  }
}

void MpiBackend::run_in_background() {
  // Waking the thread for each collective would cost more than a small one takes. So it looks in
  // every millisecond while collectives follow each other closely, and more often only if it finds
  // work. Between rare ones it dozes, and leaves the core to the rank.
  Lock lock(mutex_);
  uint64_t seen = 0;
  auto last_start = Clock::now();
  while (!closed_) {
    while (poll()) {
    }
    heed_notices();
    if (std::exchange(seen, started_) != started_) last_start = Clock::now();
    const auto quiet = Clock::now() - last_start;
    const bool has_work = transport_.busy() || engine_.unfinished();
    dozing_ = !has_work && quiet > 3ms;
    alarm_.wait_for(lock, dozing_ ? 50ms : has_work && quiet < 1s ? 50us : 1000us);
  }
}

void MpiBackend::drain() {
  const Lock lock = enter();
  while (const std::shared_ptr<Operation> operation = engine_.unfinished()) {
    operation->ticket().mark.advance(FlightEntry::State::awaited);
    poll_until([&] { return operation->done(); }, [&] { return operation.get(); });
  }
  poll_until([&] { return !transport_.busy() && !notices_.busy(); },
             []() -> const Operation* { return nullptr; });
}

void MpiBackend::end_program() {
  const Lock lock = enter();
  has_returned_ = true;
}

void MpiBackend::check_mail() {
  const Lock lock = enter();
  while (poll()) {
  }
  heed_notices();
}

void MpiBackend::close() {
  drain();
  stop_thread();
  mpi_.close();
  log_.end(flight::Ending::returned);
}

void MpiBackend::stop_thread() {
  Lock lock(mutex_);
  closed_ = true;
  lock.unlock();
  alarm_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void MpiBackend::fail_job(const Failure& failure) {
  const Lock lock(mutex_);
  shutdown_.fail(failure);
}

}  // namespace tessera::detail
