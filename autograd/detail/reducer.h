#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "tessera/dtensor/detail/flat_bucket.h"
#include "tessera/dtensor/detail/graph.h"

namespace tessera::detail {

/// Lays the gradients of leaves out like them, and adds them to what they have.
///
/// Pending sums go in buckets, one collective each: an all-reduce, or a reduce-scatter where the
/// leaves are sharded along a pending mesh dim. A bucket leaves when it is full or its unit is
/// complete, and travels while backward goes on until the next one is ready.
class Reducer {
 public:
  /// `leaf` must live until `finish`.
  void add(Node& leaf, DTensor grad);
  /// No more will come for this unit.
  void close(const GradientUnit& unit);
  void finish();

 private:
  struct Kind {
    DeviceMesh mesh;
    DType dtype;
    MeshDimSet scattered;
    MeshDimSet all_reduced;
    const GradientUnit* unit;

    bool operator==(const Kind&) const = default;
  };
  struct Bucket {
    Kind kind;
    FlatBucket flat;
    std::vector<Node*> leaves = {};
    std::vector<Tensor> shards = {};
    int64_t bytes = 0;
    Work work = Work();
  };

  void send_off(size_t index);
  void receive();

  /// At most one of each kind.
  std::vector<Bucket> filling_;
  std::optional<Bucket> travelling_;
};

}  // namespace tessera::detail
