#include <cstdlib>

#include <sched.h>
#include <unistd.h>

#include "tessera/base/rank_context.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

int threads_with(const char* limit) {
  const char* found = std::getenv("OMP_NUM_THREADS");
  const std::string before = found != nullptr ? found : "";
  setenv("OMP_NUM_THREADS", limit, 1);
  const int threads = simulate(1, [](World&) { return RankContext::current().threads; })[0];
  found != nullptr ? setenv("OMP_NUM_THREADS", before.c_str(), 1) : unsetenv("OMP_NUM_THREADS");
  return threads;
}

TEST_CASE("OMP_NUM_THREADS lowers a rank's threads, and never raises them") {
  CHECK_EQ(threads_with("1"), 1);
  CHECK_EQ(threads_with("1,4"), 1);
  for (const char* limit : {"100000", "99999999999999999999", "", "0", "-1", "many"}) {
    CAPTURE(limit);
    CHECK_EQ(threads_with(limit), available_cores());
  }
}

// CTest runs it with OMP_PROC_BIND.
TEST_CASE("OpenMP's binding of the first thread takes no core away" * doctest::skip()) {
  cpu_set_t inherited;
  REQUIRE_EQ(sched_getaffinity(getppid(), sizeof inherited, &inherited), 0);
  CHECK_EQ(available_cores(), CPU_COUNT(&inherited));
}

}  // namespace
}  // namespace tessera::testing
