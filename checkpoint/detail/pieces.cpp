#include "tessera/checkpoint/detail/pieces.h"

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/checkpoint/detail/files.h"
#include "tessera/checkpoint/detail/folder.h"
#include "tessera/checkpoint/safetensors.h"

namespace tessera::detail {
namespace {

constexpr size_t kTallySize = 3;

/// The elements that a piece has in common with a shard.
struct Need {
  const std::string& name;
  const StoredPiece& piece;
  size_t tally;
  Selection common;
};

SafetensorsReader open_data(const std::string& path, const std::string& name) {
  try {
    // The reader would take a folder too, and follow an index in it.
    const InputFile regular(path);
    return SafetensorsReader::open(path);
  } catch (const Error& error) {
    fail("{} (it should hold a piece of the tensor '{}')", error.what(), name);
  }
}

Tensor read_part(const SafetensorsReader& file, const Need& need, DType dtype) {
  const TensorInfo info = file.info(need.name);
  const Shape shape = shape_of(need.piece.indices);
  if (info.dtype != dtype || info.shape != shape) {
    fail("{}: the piece of the tensor '{}' is {} of shape {}, but the index says {} of shape {}",
         file.file_of(need.name), need.name, info.dtype, info.shape, dtype, shape);
  }
  return file.read(need.name, positions_of(need.piece.indices, need.common));
}

}  // namespace

ReadShards read_shards(const std::string& dir, const Index& index,
                       const std::map<std::string, Selection>& wanted) {
  ReadShards read;
  // By file, since there may be more files than a process can have open.
  std::map<std::string, std::vector<Need>> needs;
  for (const auto& [name, tensor] : index.tensors) {
    const auto own = wanted.find(name);
    for (const StoredPiece& piece : tensor.pieces) {
      Need need{name, piece, read.tallies.size(), {}};
      read.tallies.resize(need.tally + kTallySize);
      if (own == wanted.end()) continue;
      for (size_t dim = 0; dim < piece.indices.size(); ++dim) {
        need.common.push_back(intersect(piece.indices[dim], own->second[dim]));
      }
      if (numel(shape_of(need.common)) > 0) needs[piece.file].push_back(std::move(need));
    }
  }
  for (const auto& [name, list] : needs) {
    const SafetensorsReader file = open_data(path_in(dir, name), list.front().name);
    for (const Need& need : list) {
      const IndexedTensor& tensor = index.tensors.at(need.name);
      const Tensor part = read_part(file, need, tensor.dtype);
      const uint64_t sum = checksum(part, need.common, tensor.shape);
      read.tallies[need.tally] = part.numel();
      read.tallies[need.tally + 1] = static_cast<int64_t>(sum >> 32);
      read.tallies[need.tally + 2] = static_cast<uint32_t>(sum);
      const Selection& own = wanted.at(need.name);
      Tensor& shard = read.shards[need.name];
      if (need.common == own) {
        shard = part;
      } else {
        if (!shard.defined()) shard = Tensor::empty(shape_of(own), tensor.dtype);
        shard.write(positions_of(own, need.common), part);
      }
    }
    read.bytes += file.bytes_read();
  }
  for (const auto& [name, own] : wanted) {
    if (!read.shards.contains(name)) {
      read.shards[name] = Tensor::empty(shape_of(own), index.tensors.at(name).dtype);
    }
  }
  return read;
}

void check_tallies(const std::string& dir, const Index& index,
                   const std::vector<int64_t>& tallies) {
  const int64_t* tally = tallies.data();
  for (const auto& [name, tensor] : index.tensors) {
    for (const StoredPiece& piece : tensor.pieces) {
      const int64_t size = numel(shape_of(piece.indices));
      if (tally[0] == 0 || tally[0] % size != 0) {
        fail(
            "load_checkpoint: the ranks' shards of the tensor '{}' do not make up the whole; give "
            "it the same mesh and placements on all",
            name);
      }
      const uint64_t sum = (static_cast<uint64_t>(tally[1]) << 32) + tally[2];
      if (sum != piece.checksum * (tally[0] / size)) {
        fail("{}: the tensor '{}' is corrupt: its data does not fit the checksum in the index",
             path_in(dir, piece.file), name);
      }
      tally += kTallySize;
    }
  }
}

}  // namespace tessera::detail
