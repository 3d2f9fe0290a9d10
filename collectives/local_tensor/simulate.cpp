#include "tessera/collectives/simulate.h"

#include <thread>

#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/detail/rank_list.h"
#include "tessera/collectives/local_tensor/network.h"
#include "tessera/collectives/local_tensor/scheduler.h"

namespace tessera {

RankError::RankError(int rank, const std::string& message, std::exception_ptr cause)
    : Error(detail::text("rank {}: {}", rank, message)), rank_(rank), cause_(std::move(cause)) {}

namespace detail {
namespace {

/// Unwinds a rank after another has failed. It is no std::exception, so programs let it pass.
struct Stopped {};

class Simulation : public std::enable_shared_from_this<Simulation> {
 public:
  Simulation(int ranks, const SimulateOptions& options)
      : options_(options),
        ranks_(ranks),
        scheduler_(ranks, options),
        network_(ranks, [this](int rank, Operation& operation) {
          if (ranks_[rank].awaited == &operation) scheduler_.wake(rank);
        }) {}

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
    if (!abandoned_) scheduler_.dispatch();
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

  struct Rank {
    const RankContext* context = nullptr;
    const Operation* awaited = nullptr;
  };

  class RankBackend final : public Backend {
   public:
    RankBackend(std::shared_ptr<Simulation> simulation, int rank)
        : simulation_(std::move(simulation)), rank_(rank) {}

    int rank() const override { return rank_; }
    int size() const override { return simulation_->size(); }
    int host_of(int rank) const override {
      const int per_host = simulation_->options_.ranks_per_host;
      return per_host > 0 ? rank / per_host : 0;
    }
    std::shared_ptr<Request> start(const Ticket& ticket, Collective collective) override {
      return simulation_->start(rank_, ticket, std::move(collective));
    }
    void wait(Request& request) override {
      Lock lock = simulation_->enter(rank_);
      simulation_->wait(rank_, static_cast<Operation&>(request), lock);
    }
    bool done(Request& request) override {
      return simulation_->poll(rank_, static_cast<Operation&>(request));
    }

   private:
    std::shared_ptr<Simulation> simulation_;
    int rank_;
  };

  int size() const { return static_cast<int>(ranks_.size()); }

  void run_rank(int rank, const std::function<void(World&)>& program) {
    Lock lock(mutex_);
    if (abandoned_) return;
    scheduler_.wait_for_turn(rank, lock);
    lock.unlock();
    const std::exception_ptr failure = run_program(rank, program);
    lock.lock();
    ranks_[rank].context = nullptr;
    if (failure) stop(failure);
    step_aside(rank, State::finished);
  }

  std::exception_ptr run_program(int rank, const std::function<void(World&)>& program) {
    try {
      RankContext context;
      const RankContext::Scope scope(context);
      context.threads = std::max(1, context.threads / size());
      World world(std::make_shared<RankBackend>(shared_from_this(), rank));
      {
        const Lock lock(mutex_);
        if (failure_) return nullptr;
        ranks_[rank].context = &context;
      }
      program(world);
      Lock lock = enter(rank);
      while (const auto operation = network_.engine(rank).unfinished()) {
        wait(rank, *operation, lock);
      }
      return nullptr;
    } catch (const Stopped&) {
      return nullptr;
    } catch (const std::exception& error) {
      return std::make_exception_ptr(RankError(rank, error.what(), std::current_exception()));
    } catch (...) {
      return std::make_exception_ptr(
          RankError(rank, "threw something that is no std::exception", std::current_exception()));
    }
  }

  Lock enter(int rank) {
    Lock lock(mutex_);
    if (ranks_[rank].context != &RankContext::current()) {
      fail(
          "a mesh, tensor or group of simulated rank {} communicates outside that rank; use it "
          "only in the program that made it, and return local() or full_tensor().local()",
          rank);
    }
    if (failure_) throw Stopped();
    return lock;
  }

  std::shared_ptr<Request> start(int rank, const Ticket& ticket, Collective collective) {
    std::shared_ptr<Operation> operation =
        network_.engine(rank).prepare(ticket, std::move(collective));
    Lock lock = enter(rank);
    try {
      network_.engine(rank).start(operation);
      network_.settle();
    } catch (...) {
      stop(std::current_exception());
      throw Stopped();
    }
    options_.schedule == Schedule::seeded ? pause(rank, State::ready, lock) : scheduler_.dispatch();
    return operation;
  }

  void wait(int rank, const Operation& operation, Lock& lock) {
    if (operation.done()) return;
    ranks_[rank].awaited = &operation;
    pause(rank, State::blocked, lock);
    ranks_[rank].awaited = nullptr;
  }

  /// Lets the others run, or a loop that polls would keep them from ever arriving.
  bool poll(int rank, const Operation& operation) {
    Lock lock = enter(rank);
    if (operation.done()) return true;
    if (operation.seconds_since_start() > timeout_) {
      stop(Error(text("rank {} has polled {} for over {} s (TESSERA_TIMEOUT)", rank,
                      operation.describe_wait(), timeout_)));
    }
    pause(rank, State::ready, lock);
    return operation.done();
  }

  void pause(int rank, State state, Lock& lock) {
    step_aside(rank, state);
    scheduler_.wait_for_turn(rank, lock);
    if (failure_) throw Stopped();
  }

  void step_aside(int rank, State state) {
    scheduler_.leave(rank, state);
    if (scheduler_.deadlocked()) stop(Error(describe_deadlock()));
    scheduler_.dispatch();
  }

  void stop(const Error& error) { stop(std::make_exception_ptr(error)); }

  void stop(const std::exception_ptr& failure) {
    if (!failure_) failure_ = failure;
    for (int rank = 0; rank < size(); ++rank) scheduler_.wake(rank);
  }

  std::string describe_deadlock() const {
    constexpr size_t kMostLines = 16;
    std::vector<std::string> lines;
    std::vector<int> finished;
    for (int rank = 0; rank < size(); ++rank) {
      if (scheduler_.state(rank) == State::finished) {
        finished.push_back(rank);
      } else if (lines.size() < kMostLines) {
        lines.push_back(text("rank {} waits in {}", rank, ranks_[rank].awaited->describe_wait()));
      }
    }
    if (const size_t more = size() - finished.size() - lines.size()) {
      lines.push_back(text("{} more wait", more));
    }
    if (!finished.empty()) lines.push_back(text("finished: {}", describe_ranks(finished)));
    return "deadlock: no rank can go on\n  " + join(lines, "\n  ");
  }

  SimulateOptions options_;
  double timeout_ = timeout_seconds();
  std::mutex mutex_;
  std::vector<Rank> ranks_;
  Scheduler scheduler_;
  Network network_;
  std::exception_ptr failure_;
  bool abandoned_ = false;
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

}  // namespace detail
}  // namespace tessera
