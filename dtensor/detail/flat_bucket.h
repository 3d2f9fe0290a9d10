#pragma once

#include <vector>

#include "tessera/collectives/detail/collective.h"
#include "tessera/dtensor/dtensor.h"

namespace tessera::detail {

/// Several tensors in one flat buffer, so that one collective serves them all. Each has a `coarse`
/// layout, and a `fine` one that cuts one of its dims further along `dims`. The members' fine
/// shards are then stretches of the coarse buffer, which so needs no unpacking.
class FlatBucket {
 public:
  FlatBucket(DeviceMesh mesh, MeshDimSet dims) : mesh_(std::move(mesh)), dims_(dims) {}

  /// Whether two layouts are related in that way, or for no `dims` have the same cuts.
  static bool fits(const Layout& coarse, const Layout& fine, MeshDimSet dims);
  void add(const Layout& coarse, const Layout& fine);

  /// Copies and converts shards into a new buffer, letting go of each on the way.
  static Tensor pack(std::vector<Tensor> shards, DType dtype);
  /// The tensors' shards as views of a buffer.
  std::vector<Tensor> coarse_shards(const Tensor& buffer) const;
  std::vector<Tensor> fine_shards(const Tensor& buffer) const;

  /// From this rank's fine buffer to the coarse one, and back with a sum.
  Work all_gather(const Tensor& fine) const;
  /// The ranks must also agree on `details`.
  Work reduce_scatter(const Tensor& coarse, uint64_t details) const;

 private:
  struct Entry {
    Layout coarse;
    Layout fine;
  };

  std::vector<Tensor> views(const Tensor& buffer, Layout Entry::*layout) const;
  int64_t count(Layout Entry::*layout) const;
  /// Each member's part of a coarse buffer.
  std::vector<Runs> stretches() const;
  std::vector<Piece> pieces(const Tensor& coarse) const;
  Collective begin(CollectiveKind kind, const Tensor& from, int64_t result) const;

  DeviceMesh mesh_;
  MeshDimSet dims_;
  std::vector<Entry> entries_;
};

}  // namespace tessera::detail
