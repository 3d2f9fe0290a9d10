#include "tessera/collectives/local_tensor/network.h"

#include <unordered_map>

#include "tessera/tensor/cpu/copy_bytes.h"

namespace tessera::detail {

class Network::Endpoint final : public Transport {
 public:
  Endpoint(Network& network, int rank, PartLimits limits)
      : engine(*this, limits), network_(network), rank_(rank) {}

  bool send(int to, Envelope envelope, const Part& part, Operation& operation) override {
    network_.count(to, envelope);
    if (!envelope.encloses_data()) {
      envelope.tag = static_cast<int32_t>(next_tag_++);
      offers_[envelope.tag] = {part.dense(), &operation};
      network_.deliveries_.push_back({to, nullptr, envelope});
      return false;
    }
    Delivery& delivery = network_.deliveries_.emplace_back(Delivery{to, nullptr, envelope});
    if (envelope.bytes == 0) return true;
    if (part.region.is_dense()) {
      delivery.owner = part.region.tensor().storage();
      delivery.enclosed = part.dense();
    } else {
      delivery.packed.resize(envelope.bytes);
      part.pack(delivery.packed.data());
      delivery.enclosed = delivery.packed.data();
    }
    return true;
  }

  bool fetch(const Envelope& envelope, std::byte* into, Operation& /*operation*/) override {
    const Offer offer =
        network_.endpoints_[envelope.source]->offers_.extract(envelope.tag).mapped();
    cpu::copy_bytes(into, offer.data, envelope.bytes);
    network_.deliveries_.push_back({envelope.source, offer.operation});
    return true;
  }

  void finished(Operation& operation) override { network_.on_finished_(rank_, operation); }

  Engine engine;

 private:
  struct Offer {
    const std::byte* data;
    Operation* operation;
  };

  Network& network_;
  int rank_;
  uint32_t next_tag_ = 0;
  std::unordered_map<int32_t, Offer> offers_;
};

Network::Network(int ranks, int ranks_per_host, PartLimits limits,
                 std::function<void(int, Operation&)> on_finished)
    : ranks_per_host_(ranks_per_host), counts_(ranks), on_finished_(std::move(on_finished)) {
  for (int rank = 0; rank < ranks; ++rank) {
    endpoints_.push_back(std::make_unique<Endpoint>(*this, rank, limits));
  }
}

Network::~Network() = default;

Engine& Network::engine(int rank) { return endpoints_[rank]->engine; }

void Network::count(int to, const Envelope& envelope) {
  ++counts_[envelope.source].sent;
  MessageCounts& receiver = counts_[to];
  ++receiver.received;
  receiver.received_bytes += envelope.bytes;
  if (host_of(to) != host_of(envelope.source)) receiver.bytes_from_other_hosts += envelope.bytes;
}

void Network::drain() {
  while (!deliveries_.empty()) {
    std::swap(deliveries_, delivering_);
    for (Delivery& waiting : delivering_) {
      const Delivery next = std::move(waiting);
      if (next.sender) {
        engine(next.rank).transferred(*next.sender);
      } else {
        engine(next.rank).deliver(next.envelope, next.enclosed);
      }
    }
    delivering_.clear();
  }
}

}  // namespace tessera::detail
