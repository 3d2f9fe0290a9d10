#include "tessera/collectives/messages/engine.h"

#include "tessera/base/detail/format.h"

namespace tessera::detail {

std::shared_ptr<Operation> Engine::prepare(const Ticket& ticket, Collective&& collective) const {
  return std::make_shared<Operation>(ticket, std::move(collective), most_part_bytes_);
}

void Engine::start(const std::shared_ptr<Operation>& operation) {
  const auto at =
      slots_.try_emplace({operation->ticket().queue, operation->ticket().sequence}).first;
  at->second.operation = operation;
  for (const QueuedMessage& message : at->second.unexpected)
    operation->check_agreement(message.envelope);
  begin_round(at->second);
  drive(at);
}

void Engine::deliver(const Envelope& envelope, const std::byte* enclosed) {
  const auto at = slots_.try_emplace({envelope.queue, envelope.sequence}).first;
  if (Operation* operation = at->second.operation.get()) {
    operation->check_agreement(envelope);
    if (operation->accept(envelope, enclosed, transport_)) return drive(at);
  }
  const int64_t kept = envelope.encloses_data() ? envelope.bytes : 0;
  at->second.unexpected.push_back({envelope, {enclosed, enclosed + kept}});
}

void Engine::transferred(Operation& operation) {
  operation.transferred();
  drive(slots_.find({operation.ticket().queue, operation.ticket().sequence}));
}

bool Engine::begin_round(Slot& slot) {
  if (!slot.operation->begin_round(transport_)) return false;
  // In order, since each sender's first message belongs to this round.
  for (QueuedMessage& message : std::exchange(slot.unexpected, {})) {
    if (!slot.operation->accept(message.envelope, message.enclosed.data(), transport_)) {
      slot.unexpected.push_back(std::move(message));
    }
  }
  return true;
}

void Engine::drive(Slots::iterator at) {
  Slot& slot = at->second;
  while (slot.operation->round_is_complete()) {
    slot.operation->end_round(transport_);
    if (begin_round(slot)) continue;
    slot.operation->ticket().mark.advance(FlightEntry::State::done);
    transport_.finished(*slot.operation);
    slot.operation.reset();
    if (slot.unexpected.empty()) slots_.erase(at);
    return;
  }
}

std::shared_ptr<Operation> Engine::unfinished() const {
  for (const auto& [place, slot] : slots_) {
    if (slot.operation) return slot.operation;
  }
  return nullptr;
}

std::optional<std::string> Engine::unclaimed_mail(int own) const {
  for (const auto& [place, slot] : slots_) {
    if (slot.unexpected.empty()) continue;
    const Envelope& envelope = slot.unexpected[0].envelope;
    if (envelope.description.kind == CollectiveKind::exit) continue;
    return text("rank {} ended without meeting the {} of rank {}", own, envelope.description,
                envelope.source);
  }
  return std::nullopt;
}

}  // namespace tessera::detail
