#include "tessera/collectives/mpi/mpi_shared_transport.h"

#include <algorithm>
#include <chrono>

#include "tessera/tensor/cpu/streaming.h"

namespace tessera::detail {

SharedTransport::SharedTransport(MpiTransport& mpi, const Hosts& hosts, int rank)
    : mpi_(mpi), segment_(hosts.segment.get()), places_(hosts.host_of_rank.size(), -1) {
  int count = 0;
  for (size_t other = 0; segment_ != nullptr && other < places_.size(); ++other) {
    if (hosts.host_of_rank[other] == hosts.host_of_rank[rank]) places_[other] = count++;
  }
  is_only_host_ = count == std::ssize(places_);
  if (segment_ == nullptr) return;
  known_heads_.resize(count);
  inbox_ = &segment_->area(places_[rank]).inbox;
  outbox_memory_ = segment_->area(places_[rank]).outbox.data();
  outbox_ = Outbox(outbox_memory_);
}

const std::byte* SharedTransport::lend(const Envelope& envelope, const Part& part) {
  // Only `take` reuses memory, so the last loan is intact even if its readers have all left.
  if (last_lent_ == nullptr) {
    std::byte* room = outbox_.take(envelope.bytes);
    if (room == nullptr) return nullptr;
    constexpr int64_t kLargePiece = int64_t{1} << 20;
    envelope.piece_bytes < kLargePiece ? part.pack(room) : pack_large(part, envelope.bytes, room);
    last_lent_ = room;
  }
  Outbox::add_reader(last_lent_);
  return last_lent_;
}

void SharedTransport::pack_large(const Part& part, int64_t bytes, std::byte* room) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  streaming_.streams() ? cpu::pack_past_caches(part.region, part.first, part.count, room)
                       : part.pack(room);
  streaming_.record_write(bytes, std::chrono::duration<double>(Clock::now() - start).count());
}

bool SharedTransport::send(int to, Envelope envelope, const Part& part, Operation& operation) {
  if (!part.repeats) last_lent_ = nullptr;
  const int place = places_[to];
  if (place < 0) return mpi_.send(to, envelope, part, operation);
  if (envelope.encloses_data()) return post(place, envelope, part, &operation);

  // A negative tag is an offset into the outbox.
  const std::byte* lent = lend(envelope, part);
  envelope.tag = lent ? -static_cast<int32_t>(lent - outbox_memory_)
                      : mpi_.offer(to, part.dense(), envelope.bytes, operation);
  // Going ahead overlaps packing with reading. A send does not, to behave as on other transports.
  // A round that holds loans always does: two that waited for their own to return would deadlock.
  if (lent != nullptr && !envelope.description.is_pairwise() &&
      (operation.holds_loans() || outbox_.bytes_lent() <= Outbox::kBytes / 2)) {
    return post(place, envelope, part, &operation);
  }
  post(place, envelope, part, nullptr);
  if (lent == nullptr) return false;
  outbox_.pin(lent);
  unread_.push_back({lent, &operation});
  return false;
}

bool SharedTransport::post(int place, const Envelope& envelope, const Part& part,
                           Operation* operation) {
  const auto fill = [&](std::byte* enclosed) { part.pack(enclosed); };
  if (!backlog_.contains(place) &&
      segment_->area(place).inbox.post(envelope, known_heads_[place], fill)) {
    return true;
  }
  QueuedMessage& message = backlog_[place].emplace_back(QueuedMessage{envelope, {}, operation});
  if (envelope.encloses_data()) {
    message.enclosed.resize(envelope.bytes);
    fill(message.enclosed.data());
  }
  return false;
}

const std::byte* SharedTransport::borrow(const Envelope& envelope) {
  if (envelope.tag >= 0) return nullptr;
  return segment_->area(places_[envelope.source]).outbox.data() - envelope.tag;
}

bool SharedTransport::send_backlog(Engine& engine) {
  for (auto& [place, messages] : backlog_) {
    const QueuedMessage& message = messages.front();
    const auto fill = [&](std::byte* enclosed) { std::ranges::copy(message.enclosed, enclosed); };
    if (!segment_->area(place).inbox.post(message.envelope, known_heads_[place], fill)) continue;
    Operation* operation = message.operation;
    messages.pop_front();
    if (messages.empty()) backlog_.erase(int{place});
    // This may send more, so the loop ends here.
    if (operation) engine.transferred(*operation);
    return true;
  }
  return false;
}

bool SharedTransport::collect_receipts(Engine& engine) {
  std::vector<Operation*> read;
  std::erase_if(unread_, [&](const Unread& sent) {
    if (Outbox::has_readers(sent.data)) return false;
    outbox_.unpin(sent.data);
    read.push_back(sent.operation);
    return true;
  });
  for (Operation* operation : read) engine.transferred(*operation);
  return !read.empty();
}

bool SharedTransport::poll(Engine& engine) {
  bool progressed = false;
  if (const Inbox::Cell* cell = inbox_ ? inbox_->front() : nullptr) {
    engine.deliver(cell->envelope, cell->enclosed.data());
    inbox_->pop();
    progressed = true;
  }
  if (!backlog_.empty() && send_backlog(engine)) progressed = true;
  if (!unread_.empty() && collect_receipts(engine)) progressed = true;
  // Where ranks outnumber cores, an MPI call that finds nothing gives the core away. So it comes
  // only when the segment has nothing more, or has had many turns.
  constexpr int kMostTurns = 16;
  if (progressed && ++turns_without_mpi_ < kMostTurns) return true;
  turns_without_mpi_ = 0;
  return ((!is_only_host_ || mpi_.busy()) && mpi_.poll(engine)) || progressed;
}

}  // namespace tessera::detail
