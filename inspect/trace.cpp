#include "tessera/inspect/trace.h"

namespace tessera {

std::vector<std::string> Trace::collective_names() const {
  std::vector<std::string> names;
  names.reserve(collectives_.size());
  for (const Collective& collective : collectives_) names.push_back(collective.name);
  return names;
}

int64_t Trace::received_bytes() const {
  int64_t total = 0;
  for (const Collective& collective : collectives_) total += collective.received_bytes;
  return total;
}

void Trace::clear() {
  ops_.clear();
  collectives_.clear();
}

void Trace::on_event(const Event& event) {
  if (event.kind == Event::Kind::op) {
    ops_.emplace_back(event.name);
  } else {
    collectives_.push_back({std::string(event.name),
                            std::string(event.serves),
                            {event.ranks.begin(), event.ranks.end()},
                            event.received_bytes});
  }
}

}  // namespace tessera
