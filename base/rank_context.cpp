#include "tessera/base/rank_context.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include <sched.h>

namespace tessera {

RankContext::Scope::Scope(RankContext& context) : before_(std::exchange(active, &context)) {}

RankContext::Scope::~Scope() { active = before_; }

RankContext::RankContext() : threads(available_cores()) {}

RankContext::~RankContext() = default;

RankContext& RankContext::thread_default() {
  thread_local RankContext context;
  return context;
}

size_t RankContext::new_slot() {
  static std::atomic<size_t> next = 0;
  return next++;
}

int available_cores() {
  // Launchers bind ranks to cores, which std::thread::hardware_concurrency() does not see.
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return 1;
  return std::max(1, CPU_COUNT(&mask));
}

}  // namespace tessera
