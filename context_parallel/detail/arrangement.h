#pragma once

#include <memory>

#include "tessera/context_parallel/detail/settings.h"
#include "tessera/dtensor/detail/propagation.h"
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

  MeshDimSet mesh_dims() const {
    return batch.mesh_dims() | key_heads.mesh_dims() | group.mesh_dims() | queries.mesh_dims() |
           keys.mesh_dims();
  }
  /// Whether a rank has whole rows of a matrix. Only keys that stay where they are cut its columns.
  bool has_all_columns() const { return !keys.is_cut() || !ring_dims().empty(); }

  /// Of a bias or a mask of this shape: a rank has what its scores need.
  Layout matrix_layout(const Shape& mesh_shape, const Shape& shape) const;
  Layout query_layout(const Shape& mesh_shape, int64_t depth) const;
  Layout key_layout(const Shape& mesh_shape, int64_t depth) const;
};

/// What the plan of a call has for its kernel.
struct AttentionSchedule {
  DeviceMesh mesh;
  Arrangement working;
  /// Of the result while it is computed.
  Layout computed;
};

/// Whether the mesh is on cuda, or in a dry run is meant to be.
bool is_on_gpus(const DeviceMesh& mesh);

/// Refuses q, k and v that do not fit together.
void check_operands(const Signature& call);

/// The rules and planners of attention, whose results are the output and, for backward, the output
/// as it was computed and its log-sum-exp; and of its gradient, which gives those of q, k, v and
/// the settings' `gradients`.
Rule attention_rule(const Signature& call);
Rule attention_backward_rule(const Signature& call);
Candidate plan_attention(const Signature& signature, const std::vector<Layout>& sources,
                         const DeviceMesh& mesh, std::string* explanation);
Candidate plan_attention_backward(const Signature& signature, const std::vector<Layout>& sources,
                                  const DeviceMesh& mesh, std::string* explanation);

}  // namespace tessera::detail
