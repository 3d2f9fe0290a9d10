#include "tessera/checkpoint/detail/pieces.h"

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/checkpoint/detail/coverage.h"
#include "tessera/checkpoint/detail/safetensors_data.h"

namespace tessera::detail {
namespace {

bool wants_first_element(const StoredPiece& piece) {
  return std::ranges::equal(piece.indices, piece.common, {}, &Runs::first, &Runs::first);
}

}  // namespace

ReadShards read_shards(const Index& index, const WantedElements& wanted) {
  ReadShards read;
  std::map<std::string_view, ReadTally> tallies;
  visit_pieces(index, wanted, [&](const StoredPiece& piece) {
    const Tensor part = read_selection(piece.file, piece.name, piece.stored,
                                       positions_of(piece.indices, piece.common));
    read.bytes += part.nbytes();
    ReadTally& tally = tallies[piece.name];
    tally.elements += part.numel();
    tally.checksum.add(checksum(part, piece.common, index.tensors.at(piece.name).shape));
    if (wants_first_element(piece)) tally.stored_checksum.add(piece.checksum);
    const Selection& own = wanted.at(piece.name);
    Tensor& shard = read.shards[piece.name];
    if (piece.common == own) {
      shard = part;
    } else {
      if (!shard.defined()) shard = Tensor::empty(shape_of(own), part.dtype());
      shard.write(positions_of(own, piece.common), part);
    }
  });
  for (const auto& [name, own] : wanted) {
    tallies[name].weight.add(selection_weight(own));
    if (!read.shards.contains(name)) {
      read.shards[name] = Tensor::empty(shape_of(own), index.tensors.at(name).dtype);
    }
  }
  for (const auto& entry : index.tensors) read.tallies.push_back(tallies[entry.first]);
  return read;
}

void check_read_whole(const Index& index, const std::vector<ReadTally>& tallies) {
  auto next = tallies.begin();
  for (const auto& [name, tensor] : index.tensors) {
    const ReadTally& tally = *next++;
    const int64_t size = numel(tensor.shape);
    if (size == 0) continue;
    const __uint128_t whole = selection_weight(select_all(tensor.shape));
    if (tally.elements == 0 || tally.elements % size != 0 ||
        tally.weight.exact() % kWeightModulus != whole * (tally.elements / size) % kWeightModulus) {
      fail(
          "load_checkpoint: the ranks' shards of the tensor '{}' do not make up the whole; give "
          "it the same mesh and placements on all",
          name);
    }
  }
}

std::string first_corrupt_tensor(const Index& index, const std::vector<ReadTally>& tallies) {
  auto next = tallies.begin();
  for (const auto& entry : index.tensors) {
    const ReadTally& tally = *next++;
    if (tally.checksum.wrapped() != tally.stored_checksum.wrapped()) return entry.first;
  }
  return {};
}

void check_pieces(const Index& index, const WantedElements& wanted, const std::string& name) {
  if (!wanted.contains(name)) return;
  visit_pieces(index, {{name, wanted.at(name)}}, [&](const StoredPiece& piece) {
    if (!wants_first_element(piece)) return;
    const Tensor whole =
        read_selection(piece.file, name, piece.stored, select_all(piece.stored.shape));
    if (checksum(whole, piece.indices, index.tensors.at(name).shape) != piece.checksum) {
      fail("{}: the tensor '{}' is corrupt: its data does not fit its checksum", piece.file.path(),
           name);
    }
  });
}

}  // namespace tessera::detail
