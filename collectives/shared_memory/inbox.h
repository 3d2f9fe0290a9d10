#pragma once

#include <array>
#include <atomic>

#include "tessera/collectives/messages/transport.h"

namespace tessera::detail {

/// Twice a cache line, since processors fetch them in pairs.
constexpr size_t kApart = 128;

/// A queue of messages in shared memory, which many processes write and one reads. It starts as
/// zeros. The reader takes every message at once, so a full one always empties.
class Inbox {
 public:
  struct alignas(kApart) Cell {
    /// The message's position plus one, once it is whole.
    std::atomic<uint64_t> stamp;
    Envelope envelope;
    alignas(64) std::array<std::byte, kMostEnclosed> enclosed;
  };

  /// False if it is full. `fill(bytes)` writes the enclosed data. `known_head` is the writer's
  /// memory of how far the reader was, which spares it a cache miss.
  template <class Fill>
  bool post(const Envelope& envelope, uint64_t& known_head, const Fill& fill) {
    uint64_t position = tail_.load(std::memory_order_relaxed);
    do {
      if (position >= known_head + kCells) known_head = head_.load(std::memory_order_acquire);
      if (position >= known_head + kCells) return false;
    } while (!tail_.compare_exchange_weak(position, position + 1, std::memory_order_relaxed));
    Cell& cell = cells_[position % kCells];
    if (envelope.encloses_data()) fill(cell.enclosed.data());
    cell.envelope = envelope;
    cell.stamp.store(position + 1, std::memory_order_release);
    return true;
  }

  /// The oldest message, or null.
  const Cell* front() const {
    const uint64_t position = head_.load(std::memory_order_relaxed);
    const Cell& cell = cells_[position % kCells];
    return cell.stamp.load(std::memory_order_acquire) == position + 1 ? &cell : nullptr;
  }

  void pop() { head_.store(head_.load(std::memory_order_relaxed) + 1, std::memory_order_release); }

 private:
  static constexpr uint64_t kCells = 32;
  static_assert(std::atomic<uint64_t>::is_always_lock_free);

  alignas(kApart) std::atomic<uint64_t> tail_;
  alignas(kApart) std::atomic<uint64_t> head_;
  std::array<Cell, kCells> cells_;
};

}  // namespace tessera::detail
