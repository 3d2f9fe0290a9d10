#pragma once

// What a checkpoint's index.json says. docs/checkpoints.md describes the format.

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "tessera/base/dtype.h"
#include "tessera/base/rank_context.h"
#include "tessera/base/runs.h"

namespace tessera::detail {

/// Some elements of a tensor, at least one, which `file` holds under the tensor's name.
struct StoredPiece {
  /// From the checkpoint's folder.
  std::string file;
  Selection indices;
  uint64_t checksum = 0;
};

struct IndexedTensor {
  DType dtype = DType::float32;
  Shape shape;
  std::vector<StoredPiece> pieces = {};
};

using IndexedValue = std::variant<int64_t, std::string>;

/// A rank's manifest has the same form, and lists that rank's share.
struct Index {
  std::map<std::string, IndexedTensor> tensors;
  std::map<std::string, IndexedValue> values;
  /// One for each rank, or one for all.
  std::vector<GeneratorState> generators;
  /// Of the file that this was read from.
  uint64_t checksum = 0;
};

/// Writes the file atomically.
void write_index(const std::string& path, const Index& index);
/// Checks all but whether the pieces cover their tensors.
Index read_manifest(const std::string& path);
/// Checks that too.
Index read_index(const std::string& path);
/// Whether the file is a JSON object that is something other than an index.
bool is_foreign_json(const std::string& path);

/// Empty if the pieces hold each element once, and otherwise what is wrong with them.
std::string coverage_fault(const IndexedTensor& tensor);

}  // namespace tessera::detail
