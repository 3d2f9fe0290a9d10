#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera {

/// Rows of tokens and what goes with them, each [batch, length]. Only the tokens must be defined.
template <class T>
struct BatchOf {
  T tokens;
  T labels = {};
  T positions = {};
  T documents = {};
};
using Batch = BatchOf<Tensor>;
using PlacedBatch = BatchOf<DTensor>;

enum class Balance : uint8_t {
  /// Plain chunks.
  none,
  zigzag,
  /// `zigzag_by_document`, for a batch of one packed row.
  by_document,
  /// `balanced_by_work`, for the mask's work summed over the rows.
  by_work,
};

struct PlaceBatchOptions {
  /// The mesh dims that cut the rows, and the one, if any, that cuts the sequence.
  std::vector<std::string> batch_dims = {};
  std::string sequence_dim = {};
  /// By default by work if there are documents or a window, else a zigzag if causal, else none.
  std::optional<Balance> balance = {};
  /// The mask that attention will be given.
  bool causal = true;
  std::optional<int64_t> window = {};
};

/// Gives all parts of a batch one layout. Every rank passes the same batch and keeps its own share,
/// without communication. Positions that are not given count from 0 in each document or row.
PlacedBatch place_batch(const Batch& batch, const DeviceMesh& mesh,
                        const PlaceBatchOptions& options);

}  // namespace tessera
