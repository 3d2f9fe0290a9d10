#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "tessera/collectives/detail/collective.h"
#include "tessera/inspect/detail/collective_time.h"
#include "tessera/mesh/device_mesh.h"
#include "tessera/placements/layout.h"

namespace tessera::detail {

/// The times of redistributions and of passes over memory, for the first rank of a mesh. It prices
/// a million pairs of layouts, and so only compares their cuts, in place of making each plan.
class Prices {
 public:
  /// `hardware` must outlive it.
  Prices(const Hardware& hardware, const DeviceMesh& mesh);

  /// A layout, with what is needed of it again and again.
  struct Known {
    Layout layout;
    std::vector<int> dims;
    int64_t local_elements;
    /// Whether no rank has much more than the first, for which all is priced.
    bool is_balanced = true;
  };
  const Known& know(const Layout& layout);

  /// Whether an op that is planned for `to` may as well be given `from`: the same mesh dims cut the
  /// same dims into nearly the same pieces, and nothing is pending that should not be.
  bool is_as_good(const Known& from, const Known& to);
  /// Whether a rank only drops a part of what it has.
  bool only_slices(const Known& from, const Known& to);
  double redistribution(const Known& from, const Known& to, DType dtype);

  /// `bytes` is one member's terms of a reduction, or all that is gathered or exchanged.
  double collective(CollectiveKind kind, MeshDimSet dims, double bytes, DType dtype);
  /// The first within a kernel that does more, and the second as a kernel of its own.
  double pass_over(double bytes) const;
  double kernel(double bytes) const { return std::max(pass_over(bytes), hardware_.kernel_latency); }

 private:
  /// The mesh dims along which a rank keeps its indices of a dim, on the way from `from` to `to`.
  MeshDimSet kept_along(int from, int to);
  MeshDimSet moving_dims(const Known& from, const Known& to);

  const Hardware& hardware_;
  DeviceMesh mesh_;
  CollectiveTime collective_time_;
  std::unordered_map<const void*, Known> layouts_;
  std::vector<DimLayout> dims_;
  std::vector<bool> is_balanced_;
  std::unordered_multimap<uint64_t, int> dims_by_hash_;
  /// By the two dims' numbers; -1 until it is asked for.
  std::vector<std::vector<int>> kept_;
  std::unordered_map<uint64_t, double> collectives_;
};

}  // namespace tessera::detail
