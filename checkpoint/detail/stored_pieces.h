#pragma once

#include <functional>
#include <map>
#include <string>

#include "tessera/checkpoint/detail/index.h"
#include "tessera/checkpoint/detail/safetensors_header.h"

namespace tessera::detail {

/// Global indices, by the tensor's name.
using WantedElements = std::map<std::string, Selection>;

/// What one open file holds of one tensor.
struct StoredPiece {
  const InputFile& file;
  const std::string& name;
  const StoredTensor& stored;
  const Selection& indices;
  uint64_t checksum;
  /// Those of its indices that are wanted, at least one element.
  const Selection& common;
};

/// Visits the pieces that hold wanted elements. It opens each of their files once, and one at a
/// time, since there may be more than a process can have open.
void visit_pieces(const Index& index, const WantedElements& wanted,
                  const std::function<void(const StoredPiece&)>& visit);

}  // namespace tessera::detail
