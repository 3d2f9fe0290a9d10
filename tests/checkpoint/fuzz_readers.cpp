// A libFuzzer target for the readers of safetensors files and of a checkpoint's index. Each input
// is tried as both, and as the body of an index with a fitting checksum. Only an Error may come.

#include <cstdlib>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/checkpoint/detail/data_file.h"
#include "tessera/checkpoint/detail/json.h"
#include "tessera/checkpoint/detail/pieces.h"
#include "tessera/checkpoint/detail/safetensors_data.h"
#include "tessera/checkpoint/safetensors.h"

#include "tests/support/files.h"

namespace {

using namespace tessera;

constexpr int64_t kMostElements = 1 << 16;

void read_safetensors(const std::string& path) {
  const SafetensorsReader file = SafetensorsReader::open(path);
  for (const std::string& name : file.names()) {
    const Tensor whole = file.read(name);
    Selection part;
    for (const int64_t extent : whole.shape()) part.push_back(Runs::range(extent / 2, extent));
    if (!identical(file.read(name, part), whole.select(part))) std::abort();
  }
}

/// Counts the slow way what `read_index` has checked by hashing.
void check_held_once(const detail::IndexedTensor& tensor) {
  Tensor held = Tensor::full(tensor.shape, 0, DType::uint8);
  for (const detail::ListedPiece& piece : tensor.pieces) {
    const Shape shape = shape_of(piece.indices);
    if (!identical(held.select(piece.indices), Tensor::full(shape, 0, DType::uint8))) std::abort();
    held.write(piece.indices, Tensor::full(shape, 1, DType::uint8));
  }
  if (!identical(held, Tensor::full(tensor.shape, 1, DType::uint8))) std::abort();
}

/// The data files are those of the checkpoints that the tests keep.
void read_checkpoint(const std::string& path) {
  detail::Index index = detail::read_index(path);
  std::map<std::string, Selection> wanted;
  for (const auto& [name, tensor] : index.tensors) {
    if (numel(tensor.shape) > kMostElements) return;
    if (index.version == 1) check_held_once(tensor);
    wanted[name] = select_all(tensor.shape);
  }
  index.path = testing::source_path(
      detail::text("tests/checkpoint/data/version-{}/index.json", index.version));
  const detail::ReadShards read = detail::read_shards(index, wanted);
  // Whatever layout is accepted holds each element once.
  try {
    detail::check_read_whole(index, read.tallies);
  } catch (const Error&) {
    std::abort();
  }
  detail::check_pieces(index, wanted, detail::first_corrupt_tensor(index, read.tallies));
}

/// As the first rank's file of the sample of version 2.
void read_data_file(const std::string& path) {
  static const detail::Index index =
      detail::read_index(testing::source_path("tests/checkpoint/data/version-2/index.json"));
  const detail::DataFile file(path, index.id, 0);
  const Shape shape = {3, 2};
  const auto piece = file.find("weight", index.tensors.at("weight"), shape);
  detail::read_selection(file.input(), "weight", piece.stored, select_all(shape));
}

void read_with_mended_checksum(const std::string& path) {
  nlohmann::json index = detail::read_json_object(path, detail::RepeatedKeys::keep_last);
  index["checksum"] = detail::text("{:016x}", detail::checksum(index["body"].dump()));
  std::filesystem::remove(path);
  testing::write_file(path, index.dump());
  read_checkpoint(path);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const testing::TemporaryFolder folder;
  const std::string path = folder / "input";
  // Some file systems flush a file that is overwritten.
  std::filesystem::remove(path);
  testing::write_file(path, std::string(data, data + size));
  for (const auto read :
       {read_safetensors, read_data_file, read_checkpoint, read_with_mended_checksum}) {
    try {
      read(path);
    } catch (const Error& error) {
      if (*error.what() == '\0') std::abort();
    }
  }
  return 0;
}
