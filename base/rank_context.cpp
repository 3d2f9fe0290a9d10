#include "tessera/base/rank_context.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "tessera/base/detail/cores.h"

namespace tessera {

RankContext::Scope::Scope(RankContext& context) : before_(std::exchange(active, &context)) {}

RankContext::Scope::~Scope() { active = before_; }

RankContext::RankContext() : threads(detail::threads_for_cores(available_cores())) {}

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
  const cpu_set_t cores = detail::usable_cores();
  return std::max(1, CPU_COUNT(&cores));
}

}  // namespace tessera
