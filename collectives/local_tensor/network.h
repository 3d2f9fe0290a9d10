#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "tessera/collectives/local_tensor/launch_simulation.h"
#include "tessera/collectives/messages/engine.h"

namespace tessera::detail {

/// The engines of all simulated ranks and the messages between them. Whichever rank is running
/// drives them all, so collectives go on while their ranks compute or sleep.
class Network {
 public:
  /// `on_finished(rank, operation)` hears of every operation that is done.
  Network(int ranks, int ranks_per_host, PartLimits limits,
          std::function<void(int, Operation&)> on_finished);
  ~Network();

  Engine& engine(int rank);
  /// Delivers until nothing is under way.
  void drain();

  int host_of(int rank) const { return ranks_per_host_ > 0 ? rank / ranks_per_host_ : 0; }
  const std::vector<MessageCounts>& counts() const { return counts_; }

 private:
  class Endpoint;

  /// A message for `rank`, or the news that the data of its `sender` has been fetched.
  struct Delivery {
    int rank;
    Operation* sender;
    Envelope envelope = {};
    /// It points into the sender's tensor, which is thus kept, or into the packed copy.
    const std::byte* enclosed = nullptr;
    Storage owner = {};
    std::vector<std::byte> packed = {};
  };

  void count(int to, const Envelope& envelope);

  int ranks_per_host_;
  std::vector<MessageCounts> counts_;
  std::function<void(int, Operation&)> on_finished_;
  std::vector<std::unique_ptr<Endpoint>> endpoints_;
  /// Those that wait, and those under way. Both keep their memory, which so stays in the cache.
  std::vector<Delivery> deliveries_;
  std::vector<Delivery> delivering_;
};

}  // namespace tessera::detail
