#pragma once

#include <map>
#include <optional>
#include <vector>

#include "tessera/search/detail/step_graph.h"

namespace tessera::detail {

/// The cuts that the search invents. Dims that rules tie together have one structure: they are
/// plain, a product of other dims, or a row of segments. Its axes are the ways to cut it.
///
/// For example, the 96 outputs of a fused projection are split into 64, 16 and 16, and those are
/// reshaped into heads of 8, of which attention groups four queries with each key:
///
///   segments(product(product(2, 4), 8), product(2, 8), product(2, 8))
///
/// Attention needs the 8 whole, so the one axis that all segments have is the 2. Cut along it, rank
/// 0 of two holds 0:32+64:72+80:88, and no element has to move before attention.
class DimStructures {
 public:
  DimStructures(const StepGraph& graph, Shape mesh_shape);

  /// Structures are numbers, and equal ones have the same.
  int of_dim(int value, int dim) const { return structure_of_[first_of_value_[value] + dim]; }
  int of_factor(int node, int factor) const { return structure_of_[first_of_node_[node] + factor]; }
  int count(int structure) const { return structures_[structure].axes; }

  /// With these mesh dims along each axis. There is none if an axis has fewer indices than ranks.
  const std::optional<DimLayout>& lay_out(int structure, const std::vector<MeshDimSet>& cuts) const;

 private:
  class Builder;

  struct Structure {
    enum class Kind : uint8_t { chunks, zigzag, product, segments };

    Kind kind;
    int64_t extent;
    int axes;
    std::vector<int> parts = {};

    auto operator<=>(const Structure&) const = default;
  };

  std::optional<DimLayout> make_layout(const Structure& structure,
                                       const std::vector<MeshDimSet>& cuts) const;

  Shape mesh_shape_;
  std::vector<Structure> structures_;
  /// The dims of all values and then the factors of all nodes are numbered one after another.
  std::vector<int> first_of_value_;
  std::vector<int> first_of_node_;
  std::vector<int> structure_of_;
  mutable std::map<std::vector<uint32_t>, std::optional<DimLayout>> layouts_;
};

}  // namespace tessera::detail
