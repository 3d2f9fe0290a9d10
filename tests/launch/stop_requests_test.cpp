#include "tessera/launch/stop_requests.h"

#include <csignal>

#include "tessera/inspect/dry_run.h"
#include "tessera/launch/launch.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using preemption::StopRequests;

/// The step after which the ranks stop, of at most nine. `in_step` runs in each.
int64_t last_step(const World& world, const std::function<void(StopRequests&, int64_t)>& in_step) {
  StopRequests stop(world);
  for (int64_t step = 1; step < 9; ++step) {
    world.communicator().barrier().wait();
    in_step(stop, step);
    // Simulated ranks share a signal, so none may be a step behind when it comes.
    world.communicator().barrier().wait();
    if (stop.is_agreed_after(step)) {
      CHECK(stop.is_agreed_after(step));
      return step;
    }
  }
  return 9;
}

bool has_default_action(int signal) {
  struct sigaction now {};
  sigaction(signal, nullptr, &now);
  return now.sa_handler == SIG_DFL;
}

// Under MPI a stop would be the whole test program's, so tests/tools/preemption.py covers that.
TEST_CASE("a request to any one rank stops all after the same step, and without one none stops") {
  on_ranks({1, 3}, [](World& world) {
    CHECK(last_step(world, [](StopRequests&, int64_t) {}) == 9);
    for (int asked = 0; asked < world.size(); ++asked) {
      CHECK(last_step(world, [&](StopRequests& stop, int64_t step) {
              if (world.rank() == asked && step == 3) stop.request();
            }) == 4);
    }
  });
}

TEST_CASE("SIGTERM and SIGUSR1 are requests while they are taken, and only then") {
  for (const int signal : {SIGTERM, SIGUSR1}) {
    const bool was_default = has_default_action(signal);
    const auto program = [&](World& world) {
      return last_step(world, [&](StopRequests&, int64_t step) {
        if (world.rank() == 1 && step == 2) std::raise(signal);
      });
    };
    CHECK(simulate(3, program, {.schedule = Schedule::seeded}) == std::vector<int64_t>(3, 3));
    CHECK(has_default_action(signal) == was_default);
  }
}

TEST_CASE("a rank does not wait for the others at the end of a step") {
  simulate(2, [](World& world) {
    const Communicator all = world.communicator();
    StopRequests stop(world);
    // Rank 1 ends each step only after rank 0 has.
    for (int64_t step = 1; step < 4; ++step) {
      if (world.rank() == 1) all.receive({1}, DType::float32, 0).wait();
      CHECK(!stop.is_agreed_after(step));
      if (world.rank() == 0) all.send(iota({1}), 1).wait();
    }
  });
}

TEST_CASE("launch keeps an early request if told to, and gives the status 75 only after a stop") {
  const auto status_with = [](bool is_asked) {
    const auto program = [&](World& world) {
      if (is_asked) std::raise(SIGUSR1);
      CHECK(last_step(world, [](StopRequests&, int64_t) {}) == (is_asked ? 2 : 9));
    };
    return launch(0, nullptr, program, {.simulated_ranks = 2, .takes_stop_requests = true});
  };
  CHECK(status_with(true) == 75);
  CHECK(status_with(false) == 0);
}

TEST_CASE("a signal that comes too late for one StopRequests goes to the next, and only to that") {
  simulate(1, [](World& world) {
    const auto late = [](StopRequests&, int64_t step) {
      if (step == 8) std::raise(SIGUSR1);
    };
    CHECK(last_step(world, late) == 9);
    CHECK(last_step(world, [](StopRequests&, int64_t) {}) == 2);
    CHECK(last_step(world, [](StopRequests&, int64_t) {}) == 9);
  });
}

TEST_CASE("a dry run never stops, and counts no collective for asking") {
  const DryRunReport report = dry_run(8, [](World& world) {
    StopRequests stop(world);
    stop.request();
    for (int64_t step = 1; step < 4; ++step) CHECK(!stop.is_agreed_after(step));
    CHECK_ERROR(stop.is_agreed_after(-1), "the step is -1");
  });
  CHECK(report.total.collectives == 0);
}

}  // namespace
}  // namespace tessera::testing
