#include "tessera/checkpoint/detail/data_file.h"

#include <cstring>
#include <vector>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/checkpoint/detail/safetensors_data.h"

namespace tessera::detail {
namespace {

struct FirstRow {
  uint64_t stamp;
  uint64_t data_bytes;
};

struct PieceRow {
  uint64_t offset;
  uint64_t checksum;
};

constexpr int64_t kRowBytes = 16;
static_assert(sizeof(FirstRow) == kRowBytes && sizeof(PieceRow) == kRowBytes);

}  // namespace

int64_t piece_table_bytes(int64_t tensor_count) { return (1 + tensor_count) * kRowBytes; }

void write_data_file(const std::string& path, uint64_t save_id, int rank, int64_t tensor_count,
                     const std::map<std::string, PieceToWrite>& pieces) {
  std::map<std::string, Tensor> tensors;
  std::map<const Tensor*, const PieceToWrite*> sources;
  for (const auto& [name, piece] : pieces) sources[&(tensors[name] = piece.data)] = &piece;
  // The widest dtype and the lowest name put it first.
  Tensor& table = tensors[""] = Tensor::empty({1 + tensor_count, 2}, DType::int64);
  const SafetensorsPlan plan = plan_safetensors(path, tensors, true);
  std::byte* rows = table.mutable_bytes();
  std::memset(rows, 0, table.nbytes());
  uint64_t offset = 0;
  for (const Tensor* tensor : plan.data) {
    if (tensor != &table) {
      const PieceToWrite& piece = *sources.at(tensor);
      const PieceRow row{offset, checksum(piece.data, piece.indices, piece.whole)};
      std::memcpy(rows + (1 + piece.number) * kRowBytes, &row, kRowBytes);
    }
    offset += tensor->nbytes();
  }
  const FirstRow first{hash_element(rank, save_id), offset};
  std::memcpy(rows, &first, kRowBytes);
  write_safetensors(path, plan);
}

DataFile::DataFile(const std::string& path, uint64_t save_id, int rank) : file_(path) {
  uint64_t header_bytes = 0;
  const int64_t room = file_.size() - static_cast<int64_t>(sizeof header_bytes) - kRowBytes;
  if (room >= 0) file_.read(0, sizeof header_bytes, &header_bytes, "the header");
  if (room >= 0 && header_bytes <= static_cast<uint64_t>(room)) {
    data_start_ = static_cast<int64_t>(sizeof header_bytes + header_bytes);
    FirstRow first{};
    file_.read(data_start_, kRowBytes, &first, "the table of pieces");
    if (first.stamp == hash_element(rank, save_id) &&
        first.data_bytes == static_cast<uint64_t>(file_.size() - data_start_)) {
      return;
    }
  }
  // The header tells best what is wrong, if it can.
  read_safetensors_header(file_);
  fail("{}: the file is corrupt, or is not the one that rank {} wrote for this checkpoint", path,
       rank);
}

DataFile::Piece DataFile::find(const std::string& name, const IndexedTensor& tensor,
                               const Shape& shape) const {
  const int64_t row_start = data_start_ + (1 + tensor.number) * kRowBytes;
  PieceRow row{};
  if (row_start + kRowBytes <= file_.size()) {
    file_.read(row_start, kRowBytes, &row, "the table of pieces");
  }
  const int64_t bytes = numel(shape) * item_size(tensor.dtype);
  const int64_t room = file_.size() - data_start_ - bytes;
  if (row.offset == 0 || room < 0 || row.offset > static_cast<uint64_t>(room)) {
    fail("{}: the tensor '{}' is corrupt: the file has no piece of shape {} for it", file_.path(),
         name, shape);
  }
  const int64_t begin = data_start_ + static_cast<int64_t>(row.offset);
  return {{{}, tensor.dtype, shape, {begin, begin + bytes}}, row.checksum};
}

}  // namespace tessera::detail
