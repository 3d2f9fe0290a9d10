#pragma once

// A rank's data file in version 2. It is a safetensors file whose first tensor is a table, under
// the empty name that no state can use:
//
//   row 0       a stamp of the save and the rank, and the bytes of all data
//   row 1 + i   where the piece of the checkpoint's tensor i begins in the data, and its checksum
//
// A reader thus finds a piece without the header, whose length grows with the number of tensors.

#include <map>
#include <string>

#include "tessera/checkpoint/detail/files.h"
#include "tessera/checkpoint/detail/index.h"
#include "tessera/checkpoint/detail/safetensors_header.h"

namespace tessera::detail {

/// The elements at `indices` of a tensor of shape `whole`.
struct PieceToWrite {
  /// Contiguous, on the CPU.
  Tensor data;
  Selection indices;
  Shape whole;
  /// As in `IndexedTensor`.
  int64_t number = 0;
};

/// Of the table in each file of a checkpoint that has so many tensors.
int64_t piece_table_bytes(int64_t tensor_count);

void write_data_file(const std::string& path, uint64_t save_id, int rank, int64_t tensor_count,
                     const std::map<std::string, PieceToWrite>& pieces);

class DataFile {
 public:
  struct Piece {
    StoredTensor stored;
    uint64_t checksum;
  };

  /// Refuses a file that is cut off, or that another save or rank has written.
  DataFile(const std::string& path, uint64_t save_id, int rank);

  const InputFile& input() const { return file_; }
  /// The piece of `tensor`, to which its layout gives this shape.
  Piece find(const std::string& name, const IndexedTensor& tensor, const Shape& shape) const;

 private:
  InputFile file_;
  int64_t data_start_ = 0;
};

}  // namespace tessera::detail
