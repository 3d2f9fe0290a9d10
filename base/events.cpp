#include "tessera/base/events.h"

#include "tessera/base/rank_context.h"

namespace tessera {

EventSink::EventSink() { RankContext::current().sinks.push_back(this); }

EventSink::~EventSink() { std::erase(RankContext::current().sinks, this); }

}  // namespace tessera
