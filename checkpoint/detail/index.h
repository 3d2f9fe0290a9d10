#pragma once

// What a checkpoint's index.json says. docs/checkpoints.md describes the format.

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "tessera/base/dtype.h"
#include "tessera/base/error.h"
#include "tessera/base/rank_context.h"
#include "tessera/base/runs.h"

namespace tessera::detail {

/// The sums by which ranks compare their tensors have room for so many.
constexpr int kMostCheckpointRanks = 1 << 21;

/// In version 1: some elements of a tensor, at least one, which `file` holds under its name.
struct ListedPiece {
  /// From the checkpoint's folder.
  std::string file;
  Selection indices;
  uint64_t checksum = 0;
};

struct StoredMesh {
  /// The ranks first, first + step, ..., `count` in all.
  struct Ranks {
    int64_t first;
    int64_t count;
    int64_t step;
  };

  static StoredMesh of(const Shape& shape, const std::vector<int>& ranks);
  /// In row-major order.
  std::vector<int> ranks() const;

  Shape shape;
  std::vector<Ranks> runs;
};

struct IndexedTensor {
  DType dtype = DType::float32;
  Shape shape;
  /// Version 1 has these, and version 2 the rest.
  std::vector<ListedPiece> pieces = {};
  /// Tensors share these two, since either can be as long as the mesh is large.
  std::shared_ptr<const StoredMesh> mesh = {};
  std::shared_ptr<const std::string> placements = {};
  /// The writers' row-major position along the mesh dims that do not cut the tensor.
  int64_t replica = 0;
  /// Its place among the tensors' names, by which a rank's file lists it.
  int64_t number = 0;
};

using IndexedValue = std::variant<int64_t, std::string>;

/// A rank's manifest has the same form, with the tensors that fall to that rank to describe.
struct Index {
  int version = 2;
  /// The N of the folder data-N, or 0 if a version 1 has no data.
  int64_t save = 0;
  /// Drawn for each save, so that the files of another are told from its own.
  uint64_t id = 0;
  /// How many checkpoints the folder keeps.
  int keep = 1;
  std::map<std::string, IndexedTensor> tensors;
  std::map<std::string, IndexedValue> values;
  /// One for each rank, or one for all.
  std::vector<GeneratorState> generators;
  /// Of the file that this was read from.
  std::string path;
  uint64_t checksum = 0;
};

/// The file's content, in the latest version.
std::string index_text(const Index& index);
/// Writes the file atomically.
void write_index(const std::string& path, const Index& index);
/// What `read_index` throws for a version that it does not know, which is no damage.
struct UnknownVersion : Error {
  using Error::Error;
};
Index read_index(const std::string& path);
/// Whether the file is a JSON object that is something other than an index.
bool is_foreign_json(const std::string& path);

}  // namespace tessera::detail
