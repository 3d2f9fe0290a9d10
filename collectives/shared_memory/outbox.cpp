#include "tessera/collectives/shared_memory/outbox.h"

#include <algorithm>

namespace tessera::detail {

std::byte* Outbox::take(int64_t bytes) {
  constexpr auto kHead = static_cast<int64_t>(kApart);
  std::erase_if(loans_, [this](const Loan& loan) {
    if (loan.pins > 0 || has_readers(memory_ + loan.begin + kHead)) return false;
    bytes_lent_ -= loan.end - loan.begin;
    return true;
  });
  const int64_t size = kHead + round_up(bytes, kHead);
  // The first gap that fits, so that the same few stretches stay in the cache.
  int64_t begin = 0;
  auto next = loans_.begin();
  for (; next != loans_.end() && next->begin - begin < size; ++next) begin = next->end;
  if (begin + size > kBytes) return nullptr;
  loans_.insert(next, {begin, begin + size});
  bytes_lent_ += size;
  std::byte* data = memory_ + begin + kHead;
  readers(data).store(0, std::memory_order_relaxed);
  return data;
}

Outbox::Loan& Outbox::loan_of(const std::byte* data) {
  return *std::ranges::partition_point(
      loans_, [&](const Loan& loan) { return memory_ + loan.end <= data; });
}

}  // namespace tessera::detail
