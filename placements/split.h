#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tessera/base/handle.h"
#include "tessera/base/runs.h"

namespace tessera {

/// How a mesh dim divides a tensor dim, or the piece of it that earlier cuts have left.
class Split {
 public:
  /// From the plainest to the most general; the last two are shorthands for the others.
  enum class Kind : uint8_t { chunks, sizes, zigzag, runs, units, segments };

  Split() = default;

  /// Chunks of ceil(n / parts), as in PyTorch. The last may be short or empty.
  static Split chunks() { return {}; }
  /// Consecutive pieces of these sizes, one for each part. Under earlier cuts of the same dim, the
  /// list is repeated for each of their coordinates.
  static Split sizes(std::vector<int64_t> sizes);
  /// Of 2 * parts nearly equal blocks, part i gets block i from each end: a causal mask then gives
  /// all parts the same work.
  static Split zigzag();
  /// The indices of each part, listed like `sizes`.
  static Split runs(std::vector<Runs> runs);
  /// Chunks of whole units of `unit` indices, such as heads.
  static Split units(int64_t unit);
  /// The dim is a row of segments, such as a fused Q, K and V, and each is cut into chunks of whole
  /// units. `units` has one entry for all segments or one for each.
  static Split segments(std::vector<int64_t> sizes, std::vector<int64_t> units = {1});

  Kind kind() const { return kind_; }

  /// What part `part` of `parts` gets of `whole`, which is piece number `parent` of the earlier
  /// cuts. The split must have passed `check`.
  Runs piece(const Runs& whole, int64_t parent, int64_t parts, int64_t part) const;
  /// Refuses a split that does not divide each of `wholes`, pieces of `extent`, into `parts`.
  void check(std::string_view op, const std::vector<Runs>& wholes, int64_t extent,
             int64_t parts) const;

  uint64_t hash() const;
  friend bool operator==(const Split& a, const Split& b);
  /// "chunks", "sizes=[3, 1]", ...
  friend std::string to_string(const Split& split);

 private:
  struct Table;

  Split(Kind kind, Table table);

  Kind kind_ = Kind::chunks;
  static constexpr char kType[] = "Split";
  detail::Handle<const Table, kType> table_;
};

}  // namespace tessera
