// A libFuzzer target for the readers of safetensors files and of a checkpoint's index. Each input
// is tried as both, and as the body of an index with a fitting checksum. Only an Error may come.

#include <cstdlib>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/checkpoint/detail/json.h"
#include "tessera/checkpoint/detail/pieces.h"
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
  for (const detail::StoredPiece& piece : tensor.pieces) {
    const Shape shape = shape_of(piece.indices);
    if (!identical(held.select(piece.indices), Tensor::full(shape, 0, DType::uint8))) std::abort();
    held.write(piece.indices, Tensor::full(shape, 1, DType::uint8));
  }
  if (!identical(held, Tensor::full(tensor.shape, 1, DType::uint8))) std::abort();
}

/// The data files are those of the checkpoint that the tests keep.
void read_checkpoint(const std::string& path) {
  const detail::Index index = detail::read_index(path);
  std::map<std::string, Selection> wanted;
  for (const auto& [name, tensor] : index.tensors) {
    if (numel(tensor.shape) > kMostElements) return;
    check_held_once(tensor);
    wanted[name] = select_all(tensor.shape);
  }
  const std::string dir = testing::source_path("tests/checkpoint/data/version-1");
  detail::check_tallies(dir, index, detail::read_shards(dir, index, wanted).tallies);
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
  for (const auto read : {read_safetensors, read_checkpoint, read_with_mended_checksum}) {
    try {
      read(path);
    } catch (const Error& error) {
      if (*error.what() == '\0') std::abort();
    }
  }
  return 0;
}
