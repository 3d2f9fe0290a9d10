#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/base/dtype.h"
#include "tessera/base/handle.h"
#include "tessera/base/reduce_op.h"
#include "tessera/base/shape.h"

namespace tessera {
namespace detail {
class Backend;
}

/// One rank's part in one collective.
struct FlightEntry {
  using Time = std::chrono::system_clock::time_point;
  /// `awaited` means that the rank is blocked in it.
  enum class State : uint8_t { started, awaited, done };

  /// "all_reduce", "send", ...
  std::string name;
  /// The op that it serves, if any.
  std::string serves;
  /// The world ranks of the group.
  std::vector<int> ranks;
  /// Counts from 1 in each group, and for messages in each direction between two members.
  int64_t sequence = 0;
  DType dtype = DType::uint8;
  /// Up to four leading extents; -1 where members may differ.
  Shape shape;
  /// Of a reduction.
  std::optional<ReduceOp> op;
  /// A position in the group.
  std::optional<int> root;
  /// The world rank at the other end of a message.
  std::optional<int> peer;
  int64_t received_bytes = 0;
  State state = State::started;
  Time started_at;
  std::optional<Time> done_at;
};

/// A rank's latest collectives. It is always on, and nothing here takes a lock, so any thread may
/// use it while the rank is stuck.
class FlightRecorder {
 public:
  static constexpr int kCapacity = 2048;

  /// The oldest first.
  std::vector<FlightEntry> entries() const;
  /// Forgets the entries. Sequence numbers go on.
  void reset() const;
  /// Writes this rank's record into `folder`, which is made if need be, for `diagnose`.
  void dump(const std::string& folder) const;

 private:
  friend class World;

  explicit FlightRecorder(std::shared_ptr<detail::Backend> backend)
      : backend_(std::move(backend)) {}

  static constexpr char kType[] = "FlightRecorder";
  detail::Handle<detail::Backend, kType> backend_;
};

struct DiagnoseOptions {
  /// How many of each rank's latest entries to list.
  int entries = 0;
};

/// Reads the records in `folder`, whole or not. The first line says which rank diverged where, and
/// the others where each rank stands.
std::string diagnose(const std::string& folder, const DiagnoseOptions& options = {});

}  // namespace tessera
