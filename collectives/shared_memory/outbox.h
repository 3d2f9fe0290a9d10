#pragma once

#include <vector>

#include "tessera/collectives/shared_memory/inbox.h"

namespace tessera::detail {

/// Lends out stretches of shared memory that one process fills and others read in place.
class Outbox {
 public:
  static constexpr int64_t kBytes = int64_t{4} << 20;

  /// `memory` has `kBytes`.
  explicit Outbox(std::byte* memory) : memory_(memory) {}

  /// Room for `bytes` with no reader yet, or null. It lasts while it has readers.
  std::byte* take(int64_t bytes);
  int64_t bytes_lent() const { return bytes_lent_; }
  /// Between these it is not lent anew, so that `has_readers` speaks of the same readers.
  void pin(const std::byte* data) { ++loan_of(data).pins; }
  void unpin(const std::byte* data) { --loan_of(data).pins; }

  static void add_reader(const std::byte* data) { readers(data).fetch_add(1); }
  static void remove_reader(const std::byte* data) { readers(data).fetch_sub(1); }
  static bool has_readers(const std::byte* data) { return readers(data).load() > 0; }

 private:
  /// It starts with the count of its readers, a cache line before its data.
  struct Loan {
    int64_t begin;
    int64_t end;
    int pins = 0;
  };

  Loan& loan_of(const std::byte* data);

  static std::atomic<int32_t>& readers(const std::byte* data) {
    return *reinterpret_cast<std::atomic<int32_t>*>(const_cast<std::byte*>(data) - kApart);
  }

  std::byte* memory_;
  /// In the order of their addresses.
  std::vector<Loan> loans_;
  int64_t bytes_lent_ = 0;
};

}  // namespace tessera::detail
