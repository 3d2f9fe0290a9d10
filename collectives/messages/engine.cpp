#include "tessera/collectives/messages/engine.h"

#include "tessera/base/detail/format.h"

namespace tessera::detail {

std::shared_ptr<Operation> Engine::prepare(Ticket ticket, Collective&& collective) const {
  return std::make_shared<Operation>(std::move(ticket), std::move(collective), limits_);
}

void Engine::start(const std::shared_ptr<Operation>& operation) {
  const auto at =
      slots_.try_emplace({operation->ticket().queue, operation->ticket().sequence}).first;
  at->second.operation = operation;
  for (const QueuedMessage& message : at->second.unexpected)
    operation->check_agreement(message.envelope);
  if (const Operation* earlier = operation->awaited_operation()) {
    slot_of(*earlier)->second.followers.push_back(operation.get());
  } else {
    begin(at);
  }
}

Engine::Slots::iterator Engine::slot_of(const Operation& operation) {
  return slots_.find({operation.ticket().queue, operation.ticket().sequence});
}

void Engine::begin(Slots::iterator at) {
  begin_round(at->second);
  drive(at);
}

void Engine::deliver(const Envelope& envelope, const std::byte* enclosed) {
  const auto at = slots_.try_emplace({envelope.queue, envelope.sequence}).first;
  if (Operation* operation = at->second.operation.get()) {
    operation->check_agreement(envelope);
    if (operation->accept(envelope, enclosed, transport_)) return drive(at);
  }
  at->second.unexpected.push_back({envelope, {enclosed, enclosed + envelope.enclosed_bytes()}});
}

void Engine::transferred(Operation& operation) {
  operation.transferred();
  drive(slot_of(operation));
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
    const std::vector<Operation*> followers = std::exchange(slot.followers, {});
    if (slot.unexpected.empty()) slots_.erase(at);
    for (const Operation* follower : followers) begin(slot_of(*follower));
    return;
  }
}

std::shared_ptr<Operation> Engine::unfinished() const {
  for (const auto& [place, slot] : slots_) {
    if (slot.operation && slot.operation->awaited_operation() == nullptr) return slot.operation;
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
