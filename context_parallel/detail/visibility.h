#pragma once

#include <vector>

#include "tessera/context_parallel/detail/arrangement.h"
#include "tessera/dtensor/op.h"
#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera::detail {

/// The mask of a call, for the batch rows of this rank. Documents and padding are gathered along
/// the sequence, so both ends of a transfer can work out alike which keys it must carry. On cuda
/// the host does not read them, and only the causal mask and the window spare transfers.
class Visibility {
 public:
  Visibility(const AttentionSchedule& schedule, const AttentionSettings& settings,
             const Call& call);
  Visibility(const Visibility&) = delete;
  Visibility& operator=(const Visibility&) = delete;

  const AttentionMask& mask() const { return mask_; }
  /// The global positions of these queries.
  std::vector<int64_t> positions(const Runs& queries) const;
  /// All keys that any of these queries sees in any row, and few others.
  Runs keys_seen_by(const Runs& queries) const;

 private:
  void read_documents(const Tensor& ids);
  void read_padding(const Tensor& visible);

  AttentionMask mask_;
  /// The position of query 0.
  int64_t shift_;
  std::vector<int64_t> document_starts_;
  std::vector<uint8_t> visible_;
  /// For each position, from its document's first key to its last, over all rows.
  std::vector<Run> document_spans_;
  /// The keys that are padding in not all rows.
  Runs unpadded_;
};

/// The positions that lie in any of `runs`, which may overlap and come in any order.
Runs union_of(std::vector<Run> runs);

}  // namespace tessera::detail
