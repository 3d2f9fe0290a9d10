#pragma once

#include <string>
#include <vector>

#include "tessera/base/events.h"

namespace tessera::testing {

/// The collectives that the calling rank starts while this lives.
struct Traffic final : EventSink {
  void on_event(const Event& event) override {
    if (event.kind != Event::Kind::collective) return;
    names.emplace_back(event.name);
    bytes += event.received_bytes;
  }

  std::vector<std::string> names;
  int64_t bytes = 0;
};

}  // namespace tessera::testing
