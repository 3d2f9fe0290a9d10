#pragma once

#include <cstdint>
#include <vector>

#include "tessera/collectives/detail/collective.h"

namespace tessera::detail {

class Operation;

/// Up to so many bytes travel with their envelope. Larger data waits at the sender until the
/// receiver has read the envelope and agreed, so a wrong count can overwrite nothing.
constexpr int64_t kMostEnclosed = 8192;

/// The fixed-size head of every message.
struct Envelope {
  Description description;
  uint64_t queue;
  uint64_t sequence;
  /// The sender's world rank.
  int32_t source;
  /// How the transport finds data that is not enclosed.
  int32_t tag;
  /// How many of its first bytes a transport encloses, though the others must be fetched.
  int32_t head_bytes;
  /// The bytes of this message, and of the whole piece that it is a part of.
  int32_t bytes;
  int64_t piece_bytes;
  /// Of the shape that a permute sends, which its description leaves open.
  uint64_t shape_digest;

  bool encloses_data() const { return bytes <= kMostEnclosed; }
  int64_t enclosed_bytes() const { return encloses_data() ? bytes : head_bytes; }
};

/// The data of one message: some consecutive elements of a region.
struct Part {
  const Region& region;
  int64_t first;
  int64_t count;
  /// Room to pack them, if the region is not dense.
  std::byte* staging;
  /// Whether the message before it had the same data.
  bool repeats;

  void pack(std::byte* out) const;
  /// The elements as dense memory, which lasts until the round ends.
  const std::byte* dense() const;
};

/// Carries messages between ranks, in order for each pair. A call returns true if it is complete;
/// otherwise the transport calls `Engine::transferred` later, but never from inside the call.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual bool send(int to, Envelope envelope, const Part& part, Operation& operation) = 0;
  /// Brings the data that a message does not enclose.
  virtual bool fetch(const Envelope& envelope, std::byte* into, Operation& operation) = 0;
  /// In place of `fetch`: that data where it lies until it is given back, or null if it is afar.
  virtual const std::byte* borrow(const Envelope& /*envelope*/) { return nullptr; }
  virtual void give_back(const std::byte* /*data*/) {}
  /// Hears that an operation is done.
  virtual void finished(Operation& operation) = 0;
};

}  // namespace tessera::detail
