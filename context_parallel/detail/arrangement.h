#pragma once

#include <memory>

#include "tessera/context_parallel/attention.h"
#include "tessera/dtensor/detail/propagation.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/op_attributes.h"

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

/// The attributes of attention and of its gradient. The operands of both are q, k and v, and where
/// there are any, the documents, the key mask and the draw for dropout. Those of the gradient go on
/// with the result as it was computed, its log-sum-exp and its gradient.
struct AttentionSettings {
  AttentionMethod method;
  bool causal;
  /// Zero for none.
  int64_t window;
  int64_t max_gathered_bytes;
  /// Of the result that backward gets, and of the gradients: a half type stays only on a GPU.
  DType kept_dtype;
  bool has_documents;
  bool has_key_mask;
  double scale;
  double dropout;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("method", method);
    writer.for_rule("causal", causal);
    writer.for_rule("window", window);
    writer.for_rule("max_gathered_bytes", max_gathered_bytes);
    writer.for_rule("kept_dtype", kept_dtype);
    writer.for_kernel("has_documents", has_documents);
    writer.for_kernel("has_key_mask", has_key_mask);
    writer.for_kernel("scale", scale);
    writer.for_kernel("dropout", dropout);
  }

  /// Positions among the operands.
  static constexpr int documents() { return 3; }
  int key_mask() const { return documents() + (has_documents ? 1 : 0); }
  int draw() const { return key_mask() + (has_key_mask ? 1 : 0); }
  int result() const { return draw() + (dropout > 0 ? 1 : 0); }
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
/// as it was computed and its log-sum-exp; and of its gradient, which gives those of q, k and v.
Rule attention_rule(const Signature& call);
Rule attention_backward_rule(const Signature& call);
Candidate plan_attention(const Signature& signature, const std::vector<Layout>& sources,
                         const DeviceMesh& mesh, std::string* explanation);
Candidate plan_attention_backward(const Signature& signature, const std::vector<Layout>& sources,
                                  const DeviceMesh& mesh, std::string* explanation);

}  // namespace tessera::detail
