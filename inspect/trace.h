#pragma once

#include <string>
#include <vector>

#include "tessera/base/events.h"

namespace tessera {

/// Records what the calling rank does for as long as it lives.
class Trace : public EventSink {
 public:
  struct Collective {
    /// "all_reduce", "all_gather", ...
    std::string name;
    /// The op that it served, "backward" for a gradient's redistribution, or nothing.
    std::string serves;
    std::vector<int> ranks;
    int64_t received_bytes;
  };

  const std::vector<std::string>& ops() const { return ops_; }
  const std::vector<Collective>& collectives() const { return collectives_; }
  /// The names of the collectives, in order.
  std::vector<std::string> collective_names() const;
  int64_t received_bytes() const;
  void clear();

  void on_event(const Event& event) override;

 private:
  std::vector<std::string> ops_;
  std::vector<Collective> collectives_;
};

}  // namespace tessera
