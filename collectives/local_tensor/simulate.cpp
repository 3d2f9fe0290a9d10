#include "tessera/collectives/simulate.h"

#include <cerrno>
#include <condition_variable>
#include <thread>

#include "tessera/base/detail/cores.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/cuda/gpu_backend.h"
#include "tessera/collectives/detail/ending.h"
#include "tessera/collectives/detail/job_settings.h"
#include "tessera/collectives/flight/store.h"
#include "tessera/collectives/local_tensor/launch_simulation.h"
#include "tessera/collectives/local_tensor/network.h"
#include "tessera/collectives/local_tensor/stalls.h"

namespace tessera {

RankError::RankError(int rank, const std::string& message, std::exception_ptr cause)
    : Error(detail::about_rank(rank, message)), rank_(rank), cause_(std::move(cause)) {}

namespace detail {
namespace {

/// Unwinds a rank after another has failed. It is no std::exception, so programs let it pass.
struct Stopped {};

std::string message_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "threw something that is no std::exception";
  }
}

class Simulation : public std::enable_shared_from_this<Simulation> {
 public:
  Simulation(int ranks, const SimulateOptions& options)
      : options_(options),
        store_(draw_job_id(), 0, ranks, ranks, settings_.flight_folder),
        contexts_(ranks),
        awaited_(ranks),
        scheduler_(ranks, options),
        network_(ranks, options.ranks_per_host, settings_.piece_bytes,
                 [this](int rank, Operation& operation) {
                   if (awaited_[rank] == &operation) scheduler_.wake(rank);
                 }) {}

  FlightStore& store() { return store_; }
  const Network& network() const { return network_; }

  /// Saves the flight records, if they have anything to say, and prints `cause`.
  void report(const std::string& program_name, const std::string& cause) {
    print_failure(program_name,
                  store_.is_used() ? cause + "\n  " + store_.save_and_describe() : cause);
  }

  void run(const std::function<void(World&)>& program) {
    std::vector<std::thread> threads;
    Lock lock(mutex_);
    try {
      for (int rank = 0; rank < size(); ++rank) {
        threads.emplace_back([&, rank] { run_rank(rank, program); });
      }
    } catch (const std::system_error& error) {
      stop(Error(text("simulate: thread {} of {} could not start ({}); simulate fewer ranks",
                      threads.size() + 1, size(), error.what())));
      abandoned_ = true;
    }
    if (!abandoned_) watch(lock);
    lock.unlock();
    for (std::thread& thread : threads) thread.join();
    if (failure_) std::rethrow_exception(failure_);
    for (int rank = 0; rank < size(); ++rank) {
      if (const auto fault = network_.engine(rank).unclaimed_mail(rank)) throw Error(*fault);
    }
  }

 private:
  using Lock = Scheduler::Lock;
  using State = Scheduler::State;

  class RankBackend final : public Backend {
   public:
    RankBackend(std::shared_ptr<Simulation> simulation, int rank)
        : simulation_(std::move(simulation)), rank_(rank) {}

    int rank() const override { return rank_; }
    int size() const override { return simulation_->size(); }
    int host_of(int rank) const override { return simulation_->network_.host_of(rank); }
    FlightLog& log() override { return simulation_->store_.log(rank_); }
    std::shared_ptr<Request> start(Ticket ticket, Collective&& collective) override {
      return simulation_->start(rank_, std::move(ticket), std::move(collective));
    }
    void wait(Request& request) override {
      Lock lock = simulation_->enter(rank_);
      simulation_->wait(rank_, static_cast<Operation&>(request), lock);
    }
    bool done(Request& request) override {
      return simulation_->poll(rank_, static_cast<Operation&>(request));
    }
    [[noreturn]] void fail_job(const Failure& failure) override {
      const Lock lock = simulation_->enter(rank_);
      simulation_->fail(rank_, failure);
      throw Stopped();
    }

   private:
    std::shared_ptr<Simulation> simulation_;
    int rank_;
  };

  int size() const { return static_cast<int>(contexts_.size()); }

  void run_rank(int rank, const std::function<void(World&)>& program) {
    Lock lock(mutex_);
    if (abandoned_) return;
    scheduler_.wait_for_turn(rank, lock);
    lock.unlock();
    const std::exception_ptr failure = run_program(rank, program);
    lock.lock();
    contexts_[rank] = nullptr;
    if (failure) stop(failure);
    store_.log(rank).end(flight::Ending::returned);
    step_aside(rank, State::finished);
    scheduler_.dispatch();
    if (++finished_ == size()) all_finished_.notify_one();
  }

  /// Waits for the ranks. One that stays in its own code while others wait for it runs out the
  /// deadline; since a thread cannot be made to leave, the process ends if it stays on.
  void watch(Lock& lock) {
    const double lap = std::min(settings_.timeout / 4, 1.0);
    double quiet = 0;
    uint64_t seen = steps_;
    while (!all_finished_.wait_for(lock, std::chrono::duration<double>(lap),
                                   [this] { return finished_ == size(); })) {
      quiet = std::exchange(seen, steps_) == steps_ ? quiet + lap : 0;
      if (quiet <= settings_.timeout) continue;
      if (failure_) {
        report(program_invocation_short_name, message_of(failure_));
        exit_now();
      }
      if (std::ssize(stall_analysis().ranks_that_are(State::running)) + finished_ < size()) {
        stop(Error(stall_analysis().blame_running_ranks(settings_.timeout)));
      }
    }
  }

  std::exception_ptr run_program(int rank, const std::function<void(World&)>& program) {
    try {
      const RankThread thread(store_, rank);
      RankContext context;
      const RankContext::Scope scope(context);
      context.threads = threads_for_cores(available_cores() / size());
      const auto backend = with_gpus(std::make_shared<RankBackend>(shared_from_this(), rank), {});
      World world(backend);
      {
        const Lock lock(mutex_);
        if (failure_) return nullptr;
        contexts_[rank] = &context;
      }
      program(world);
      backend->finish_device_work();
      Lock lock = enter(rank);
      while (const auto operation = network_.engine(rank).unfinished()) {
        wait(rank, *operation, lock);
      }
      return nullptr;
    } catch (const Stopped&) {
      return nullptr;
    } catch (...) {
      const RankError error(rank, message_of(std::current_exception()), std::current_exception());
      store_.log(rank).end(flight::Ending::failed, error.what());
      return std::make_exception_ptr(error);
    }
  }

  Lock enter(int rank) {
    Lock lock(mutex_);
    if (contexts_[rank] != &RankContext::current()) {
      detail::fail(
          "a mesh, tensor or group of simulated rank {} communicates outside that rank; use it "
          "only in the program that made it, and return local() or full_tensor().local()",
          rank);
    }
    if (failure_) throw Stopped();
    return lock;
  }

  std::shared_ptr<Request> start(int rank, Ticket ticket, Collective&& collective) {
    std::shared_ptr<Operation> operation =
        network_.engine(rank).prepare(std::move(ticket), std::move(collective));
    Lock lock = enter(rank);
    try {
      network_.engine(rank).start(operation);
      network_.drain();
    } catch (const std::exception& error) {
      fail(rank, {error.what()});
      throw Stopped();
    }
    options_.schedule == Schedule::seeded ? pause(rank, State::ready, lock) : scheduler_.dispatch();
    return operation;
  }

  void wait(int rank, const Operation& operation, Lock& lock) {
    if (operation.done()) return;
    operation.ticket().mark.advance(FlightEntry::State::awaited);
    awaited_[rank] = &operation;
    pause(rank, State::blocked, lock);
    awaited_[rank] = nullptr;
  }

  /// Lets the others run, or a loop that polls would keep them from ever arriving.
  bool poll(int rank, Operation& operation) {
    Lock lock = enter(rank);
    if (operation.done()) return true;
    if (operation.seconds_polled() > settings_.timeout) time_out(rank, operation);
    pause(rank, State::ready, lock);
    return operation.done();
  }

  void pause(int rank, State state, Lock& lock) {
    step_aside(rank, state);
    scheduler_.wait_for_turn(rank, lock);
    if (failure_) throw Stopped();
  }

  void step_aside(int rank, State state) {
    ++steps_;
    scheduler_.leave(rank, state);
    if (scheduler_.deadlocked()) stop(Error(stall_analysis().describe_deadlock()));
  }

  void time_out(int rank, const Operation& operation) {
    operation.ticket().mark.advance(FlightEntry::State::awaited);
    fail(rank, {text("rank {} gave up after {} s (TESSERA_TIMEOUT) in {}", rank, settings_.timeout,
                     operation.describe()),
                true});
  }

  void fail(int rank, const Failure& failure) {
    using flight::Ending;
    store_.log(rank).end(failure.is_timeout ? Ending::timed_out : Ending::failed, failure.cause);
    stop(Error(failure.is_timeout ? failure.cause + "\n  " + stall_analysis().find_cause()
                                  : failure.cause));
  }

  StallAnalysis stall_analysis() { return {scheduler_, awaited_, store_}; }

  void stop(const Error& error) { stop(std::make_exception_ptr(error)); }

  void stop(const std::exception_ptr& failure) {
    if (!failure_) failure_ = failure;
    store_.end_all(flight::Ending::stopped);
    for (int rank = 0; rank < size(); ++rank) scheduler_.wake(rank);
  }

  SimulateOptions options_;
  JobSettings settings_;
  FlightStore store_;
  std::mutex mutex_;
  /// Both by rank, and null while it has none.
  std::vector<const RankContext*> contexts_;
  std::vector<const Operation*> awaited_;
  Scheduler scheduler_;
  Network network_;
  std::exception_ptr failure_;
  bool abandoned_ = false;
  /// How often a rank has stepped aside.
  uint64_t steps_ = 0;
  int finished_ = 0;
  std::condition_variable all_finished_;
};

}  // namespace

void check_simulated_ranks(int ranks) {
  if (ranks < 1 || ranks > kMaxSimulatedRanks) {
    fail("simulate: {} ranks; the simulator holds 1 to {}", ranks, kMaxSimulatedRanks);
  }
}

void run_simulation(int ranks, const std::function<void(World&)>& program,
                    const SimulateOptions& options) {
  check_simulated_ranks(ranks);
  std::make_shared<Simulation>(ranks, options)->run(program);
}

std::vector<MessageCounts> count_messages(int ranks, const std::function<void(World&)>& program,
                                          const SimulateOptions& options) {
  check_simulated_ranks(ranks);
  const auto simulation = std::make_shared<Simulation>(ranks, options);
  simulation->run(program);
  return simulation->network().counts();
}

int launch_simulation(int ranks, const std::string& program_name,
                      const std::function<void(World&)>& program, const SimulateOptions& options) {
  check_simulated_ranks(ranks);
  const auto simulation = std::make_shared<Simulation>(ranks, options);
  const ExitHandlers exit_handlers(simulation->store(), false);
  try {
    simulation->run(program);
    return 0;
  } catch (const std::exception& error) {
    simulation->report(program_name, error.what());
    return 1;
  }
}

}  // namespace detail
}  // namespace tessera
