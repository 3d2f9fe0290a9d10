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
///
/// For example, on a mesh (dp, tp), these gradients arrive in this order:
///
///   leaf     lies as   gradient        goes to
///   norm     (R, R)    (P, R), 1 MB    bucket A: an all-reduce along dp
///   up       (R, S0)   (P, S0), 20 MB  bucket A, which is now past 16 MiB and starts
///   bias     (R, R)    (R, R)          the leaf at once, since nothing is pending
///   sharded  (S0, R)   (P, R), 4 MB    bucket B: a reduce-scatter along dp
///
/// `finish` then waits for A, starts B and waits for that.
///
/// Under hybrid sharding a bucket needs both: a reduce-scatter, and then an all-reduce of its share
/// among the replicas. That one travels until the next bucket's reduce-scatter is done.
class Reducer {
 public:
  /// `leaf` must live until `finish`. Unless it `reduces`, the gradient stays as it lies.
  void add(Node& leaf, DTensor grad, bool reduces = true);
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
    /// Of the gradients' provenance.
    uint64_t digest = 0;
    Work work = Work();
  };

  void start_bucket(size_t index);
  /// Waits for the bucket in flight, and stores it or starts its second collective.
  void finish_bucket();
  void finish_second();
  static void store_bucket(const Bucket& bucket, const Tensor& buffer);

  /// At most one of each kind.
  std::vector<Bucket> filling_;
  std::optional<Bucket> in_flight_;
  std::optional<Bucket> in_second_;
};

}  // namespace tessera::detail
