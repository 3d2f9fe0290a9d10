#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace tessera {
namespace detail {
class EventSink;
}

/// The state of the random generator. A draw is a function of the seed, the number of draws before
/// it and the element's global index.
struct GeneratorState {
  uint64_t seed = 0;
  uint64_t draws = 0;

  bool operator==(const GeneratorState&) const = default;
};

/// All the mutable state of one rank. Simulated ranks share a process, so none of this is global.
/// One thread at a time may run ops in a context.
class RankContext {
 public:
  /// Makes the calling thread act for `context`, as a rank's helper threads must.
  class Scope {
   public:
    explicit Scope(RankContext& context);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    RankContext* before_;
  };

  RankContext();
  RankContext(const RankContext&) = delete;
  RankContext& operator=(const RankContext&) = delete;
  ~RankContext();

  /// The calling thread's context. A thread outside any rank has one of its own.
  static RankContext& current() { return active ? *active : thread_default(); }

  /// The most threads that a kernel may use.
  int threads;

  // The rest is the library's own, and no promise is made of it.

  /// This rank's `T`, made on first use. The floors above keep their state here: the memory pool
  /// with its statistics, the plan caches, the cost model.
  template <class T>
  T& state() {
    // Every op comes here several times, so the usual way is short enough to be inlined.
    const size_t slot = slot_of<T>.load(std::memory_order_relaxed);
    if (slot < slots_.size() && slots_[slot]) [[likely]] {
      return *static_cast<T*>(slots_[slot].get());
    }
    return make_state<T>();
  }

  bool grad_enabled = true;
  GeneratorState generator;
  /// How often the program has set it.
  int64_t seedings = 0;
  bool is_dry_run = false;
  /// The op on whose behalf collectives are being issued.
  std::string_view current_op;
  /// Kept only while there are sinks.
  std::string_view current_module;
  std::vector<detail::EventSink*> sinks;

 private:
  static RankContext& thread_default();
  static size_t new_slot();

  template <class T>
  [[gnu::noinline]] T& make_state() {
    static const size_t slot = new_slot();
    slot_of<T>.store(slot, std::memory_order_relaxed);
    if (slot >= slots_.size()) slots_.resize(slot + 1);
    if (!slots_[slot]) slots_[slot] = std::make_shared<T>();
    return *static_cast<T*>(slots_[slot].get());
  }

  template <class T>
  static inline constinit std::atomic<size_t> slot_of = SIZE_MAX;
  static inline constinit thread_local RankContext* active = nullptr;
  std::vector<std::shared_ptr<void>> slots_;
};

/// The number of cores on which this process may run.
int available_cores();

}  // namespace tessera
