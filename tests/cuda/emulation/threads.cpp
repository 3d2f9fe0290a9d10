// A fiber runs one thread after another until one of them must wait. So a kernel without barriers
// is a plain loop, and fibers are kept for the next launch.

#include "tests/cuda/emulation/threads.h"

#include <array>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include <ucontext.h>

#include "tests/cuda/emulation/emulation.h"

namespace emulation {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = size_t{64} << 10;

/// For the compiler's own setjmp, which unlike swapcontext makes no system call.
using Registers = std::array<void*, 5>;

struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Registers registers = {};
  bool started = false;
};

struct Warp {
  std::vector<Fiber*> waiting;
  /// By the parity of the round, since a lane may be a round ahead of the slowest.
  alignas(64) std::byte boards[2][kWarpBoardBytes] = {};
  unsigned round = 0;
};

struct Scheduler {
  const std::function<void()>* body = nullptr;
  bool backwards = false;
  unsigned threads = 0;
  unsigned started = 0;
  unsigned finished = 0;
  Fiber* running = nullptr;
  Registers registers = {};
  std::vector<std::unique_ptr<Fiber>> fibers;
  std::vector<Fiber*> idle;
  std::deque<Fiber*> ready;
  std::vector<Fiber*> at_barrier;
  std::array<Warp, 1024 / kWarp> warps;
  std::vector<std::byte> shared;
};

Scheduler& scheduler() {
  // Never destroyed: streams may still run while the process ends.
  static auto* const instance = new Scheduler;
  return *instance;
}

[[gnu::noinline]] void jump(Registers& to) { __builtin_longjmp(to.data(), 1); }

[[gnu::noinline]] void switch_to(Registers& to, Registers& from) {
  if (__builtin_setjmp(from.data()) == 0) jump(to);
}

void work() {
  for (Scheduler& s = scheduler();;) {
    while (s.started < s.threads) {
      const unsigned number = s.backwards ? s.threads - ++s.started : s.started++;
      const dim3 shape = place.threads;
      place.thread = {number % shape.x, number / shape.x % shape.y, number / (shape.x * shape.y)};
      (*s.body)();
      ++s.finished;
    }
    s.idle.push_back(s.running);
    switch_to(s.registers, s.running->registers);
  }
}

[[gnu::noinline]] void enter(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  makecontext(&context, work, 0);
  setcontext(&context);
}

[[gnu::noinline]] void resume(Fiber& fiber) {
  Scheduler& s = scheduler();
  s.running = &fiber;
  if (std::exchange(fiber.started, true)) return switch_to(fiber.registers, s.registers);
  if (__builtin_setjmp(s.registers.data()) == 0) enter(fiber);
}

/// Returns when `count` threads have come.
void meet(std::vector<Fiber*>& waiting, unsigned count) {
  Scheduler& s = scheduler();
  if (waiting.size() + 1 == count) {
    s.ready.insert(s.ready.end(), waiting.begin(), waiting.end());
    waiting.clear();
    return;
  }
  const uint3 own = place.thread;
  waiting.push_back(s.running);
  switch_to(s.registers, s.running->registers);
  place.thread = own;
}

bool run_block() {
  Scheduler& s = scheduler();
  s.started = s.finished = 0;
  while (s.finished < s.threads) {
    Fiber* next = nullptr;
    if (!s.ready.empty()) {
      next = s.ready.front();
      s.ready.pop_front();
    } else if (s.started == s.threads) {
      return false;
    } else if (s.idle.empty()) {
      next = s.fibers.emplace_back(std::make_unique<Fiber>()).get();
    } else {
      next = s.idle.back();
      s.idle.pop_back();
    }
    resume(*next);
  }
  return true;
}

}  // namespace

void run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, const std::function<void()>& body) {
  Scheduler& s = scheduler();
  s.body = &body;
  s.backwards = !s.backwards;
  s.threads = threads.x * threads.y * threads.z;
  place.threads = threads;
  place.blocks = blocks;
  const uint64_t count = uint64_t{blocks.x} * blocks.y * blocks.z;
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t number = s.backwards ? count - 1 - i : i;
    place.block = {static_cast<unsigned>(number % blocks.x),
                   static_cast<unsigned>(number / blocks.x % blocks.y),
                   static_cast<unsigned>(number / blocks.x / blocks.y)};
    s.shared.assign(shared_bytes, std::byte{0xFF});
    if (run_block()) continue;
    s = Scheduler();
    return violation(
        "some threads of a block wait at a barrier or shuffle that others never reach");
  }
}

void block_barrier() { meet(scheduler().at_barrier, scheduler().threads); }

unsigned thread_number() {
  return (place.thread.z * place.threads.y + place.thread.y) * place.threads.x + place.thread.x;
}

std::span<std::byte> dynamic_shared_memory() { return scheduler().shared; }

void* warp_board() {
  Warp& warp = scheduler().warps[thread_number() / kWarp];
  return warp.boards[warp.round % 2];
}

void warp_barrier() {
  Warp& warp = scheduler().warps[thread_number() / kWarp];
  if (warp.waiting.size() + 1 == kWarp) ++warp.round;
  meet(warp.waiting, kWarp);
}

namespace {

/// By lane.
const uint64_t* share_in_warp(unsigned lanes, uint64_t bits) {
  if (lanes != 0xffffffffU)
    violation("a shuffle or vote among part of a warp, which is not emulated");
  auto* of_lanes = static_cast<uint64_t*>(warp_board());
  of_lanes[thread_number() % kWarp] = bits;
  warp_barrier();
  return of_lanes;
}

}  // namespace

unsigned vote_in_warp(unsigned lanes, bool vote) {
  const uint64_t* votes = share_in_warp(lanes, vote ? 1 : 0);
  unsigned ballot = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane)
    ballot |= static_cast<unsigned>(votes[lane]) << lane;
  return ballot;
}

uint64_t exchange_in_warp(unsigned lanes, uint64_t bits, int distance) {
  return share_in_warp(lanes, bits)[(thread_number() ^ static_cast<unsigned>(distance)) % kWarp];
}

}  // namespace emulation
