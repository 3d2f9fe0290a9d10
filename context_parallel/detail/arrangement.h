#pragma once

#include <memory>

#include "tessera/context_parallel/attention.h"
#include "tessera/dtensor/detail/route.h"

namespace tessera::detail {

/// How one attention call lies on the mesh while it is computed. Every method is one of these:
///
/// - along a mesh dim that cuts both queries and keys, blocks of keys go round a ring;
/// - along one that cuts only the keys, partial results are merged;
/// - along one that cuts only the queries or a group's heads, the keys' gradients are pending sums.
struct Arrangement {
  DimLayout batch;
  DimLayout key_heads;
  /// The query heads that share a key head.
  DimLayout group;
  DimLayout queries;
  DimLayout keys;

  MeshDimSet ring_dims() const { return queries.mesh_dims() & keys.mesh_dims(); }
  MeshDimSet merged_dims() const { return keys.mesh_dims() - queries.mesh_dims(); }
  MeshDimSet summed_dims() const {
    return (queries.mesh_dims() | group.mesh_dims()) - keys.mesh_dims();
  }

  Layout query_layout(const Shape& mesh_shape, int64_t depth) const;
  Layout key_layout(const Shape& mesh_shape, int64_t depth) const;
};

struct AttentionPlan {
  DeviceMesh mesh;
  Arrangement working;
  /// For q, k and v: from their own layouts to the working ones.
  std::vector<std::shared_ptr<const Route>> routes;
  /// The result as it is computed, and as it is returned.
  Layout computed;
  Layout returned;
  /// Of the log-sum-exp, which lacks the last dim.
  Layout lse = {};
};

/// The cached plan for operands on one mesh. It checks their shapes and dtypes.
std::shared_ptr<const AttentionPlan> plan_attention(const DTensor& q, const DTensor& k,
                                                    const DTensor& v,
                                                    const AttentionOptions& options);

}  // namespace tessera::detail
