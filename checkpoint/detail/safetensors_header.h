#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "tessera/checkpoint/detail/files.h"
#include "tessera/tensor/tensor.h"

// A safetensors file is the length of its header in 8 bytes, the header in JSON, and the data:
// little-endian, row-major, and covered by the tensors exactly once.
namespace tessera::detail {

struct StoredTensor {
  /// The format's name for the dtype, such as "BF16".
  std::string type;
  /// Absent if Tessera lacks it.
  std::optional<DType> dtype;
  Shape shape;
  /// Counted from the start of the file.
  Run bytes;
};

using SafetensorsHeader = std::map<std::string, StoredTensor>;

/// Reads the header, and checks it against the format and the size of the file.
SafetensorsHeader read_safetensors_header(const InputFile& file);

struct SafetensorsPlan {
  /// All that comes before the data.
  std::string prefix;
  std::vector<const Tensor*> data;
};

/// What to write into the file `path` so that it holds `tensors`.
SafetensorsPlan plan_safetensors(const std::string& path,
                                 const std::map<std::string, Tensor>& tensors,
                                 bool is_checkpoint = false);

}  // namespace tessera::detail
