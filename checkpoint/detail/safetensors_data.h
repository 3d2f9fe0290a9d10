#pragma once

#include <string>

#include "tessera/checkpoint/detail/safetensors_header.h"

namespace tessera::detail {

/// Reads the selected elements of the tensor `name`, and no other bytes.
Tensor read_selection(const InputFile& file, const std::string& name, const StoredTensor& stored,
                      const Selection& selection);

/// Writes the file atomically.
void write_safetensors(const std::string& path, const SafetensorsPlan& plan);

}  // namespace tessera::detail
