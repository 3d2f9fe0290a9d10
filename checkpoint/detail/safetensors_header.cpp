#include "tessera/checkpoint/detail/safetensors_header.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/checkpoint/detail/json.h"

namespace tessera::detail {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLengthBytes = 8;
constexpr size_t kMostDims = 64;
constexpr const char* kMetadata = "__metadata__";

using TypeName = std::pair<DType, std::string_view>;
constexpr TypeName kTypes[] = {{DType::boolean, "BOOL"},  {DType::uint8, "U8"},
                               {DType::int32, "I32"},     {DType::int64, "I64"},
                               {DType::float16, "F16"},   {DType::bfloat16, "BF16"},
                               {DType::float32, "F32"},   {DType::float64, "F64"},
                               {DType::complex64, "C64"}, {DType::complex128, "C128"}};
static_assert(std::size(kTypes) == kDTypeCount);

std::optional<DType> dtype_named(std::string_view type) {
  const auto* found = std::ranges::find(kTypes, type, &TypeName::second);
  if (found == std::end(kTypes)) return std::nullopt;
  return found->first;
}

Json read_json_of_header(const InputFile& file, int64_t& data_start) {
  const std::string& path = file.path();
  refuse_lfs_pointer(file);
  if (file.size() < kLengthBytes) {
    fail("{}: the file is cut off: its {} bytes are too few for a header", path, file.size());
  }
  uint64_t length = 0;
  file.read(0, kLengthBytes, &length, "the header");
  if (length > kMostJsonBytes) {
    fail("{}: this is no safetensors file: its header would have {} bytes, and the limit is {}",
         path, length, kMostJsonBytes);
  }
  data_start = kLengthBytes + static_cast<int64_t>(length);
  if (data_start > file.size()) {
    fail("{}: the file is cut off: it has {} bytes, and its header ends at byte {}", path,
         file.size(), data_start);
  }
  const std::string json = file.read(kLengthBytes, data_start - kLengthBytes, "the header");
  return parse_json_object(json, path, "the header", RepeatedKeys::refuse);
}

void check_metadata(const std::string& path, const Json& metadata) {
  const auto is_string = [](const Json& value) { return value.is_string(); };
  if (metadata.is_null()) return;
  if (metadata.is_object() && std::ranges::all_of(metadata, is_string)) return;
  fail("{}: {} must map names to strings, but is {}", path, kMetadata, excerpt(metadata));
}

/// The list `entry[key]`, whose numbers are small enough to be added without overflow.
Shape read_sizes(const std::string& where, const Json& entry, const char* key) {
  const Json& list = entry.at(key);
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() < uint64_t{1} << 62;
  };
  if (!list.is_array() || list.size() > kMostDims || !std::ranges::all_of(list, is_size)) {
    fail("{}: the {} must be a list of at most {} whole numbers from 0 to below 2^62, not {}",
         where, key, kMostDims, excerpt(list));
  }
  Shape sizes;
  for (const Json& value : list) sizes.push_back(value.get<int64_t>());
  return sizes;
}

StoredTensor read_entry(const std::string& where, const Json& entry, int64_t data_start) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string() || !entry.contains("shape") ||
      !entry.contains("data_offsets")) {
    fail("{}: an entry needs a dtype, a shape and data_offsets, but this is {}", where,
         excerpt(entry));
  }
  const auto type = entry["dtype"].get<std::string>();
  const Shape shape = read_sizes(where, entry, "shape");
  check_shape(where, shape);
  const Shape offsets = read_sizes(where, entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    fail("{}: the data_offsets {} are not a begin and an end", where, offsets);
  }
  const Run bytes{data_start + offsets[0], data_start + offsets[1]};
  const std::optional<DType> dtype = dtype_named(type);
  if (dtype && numel(shape) * item_size(*dtype) != bytes.size()) {
    fail("{}: the shape {} of {} needs {} bytes, but the data_offsets {} give it {}", where, shape,
         *dtype, numel(shape) * item_size(*dtype), offsets, bytes.size());
  }
  return {type, dtype, shape, bytes};
}

void check_coverage(const InputFile& file, const SafetensorsHeader& header, int64_t data_start) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> spans;
  for (const auto& [name, stored] : header) {
    spans.emplace_back(stored.bytes.begin, stored.bytes.end, name);
  }
  std::ranges::sort(spans);
  int64_t covered = data_start;
  std::string_view previous;
  for (const auto& [begin, end, name] : spans) {
    if (begin < covered) fail("{}: the tensors '{}' and '{}' overlap", file.path(), previous, name);
    if (begin > covered) {
      fail("{}: the {} bytes before the tensor '{}' belong to no tensor", file.path(),
           begin - covered, name);
    }
    if (end > file.size()) {
      fail("{}: the file is cut off in the tensor '{}': it has {} of {} bytes; fetch it again",
           file.path(), name, file.size(), std::get<1>(spans.back()));
    }
    covered = end;
    previous = name;
  }
  if (covered < file.size()) {
    fail("{}: the last {} bytes belong to no tensor", file.path(), file.size() - covered);
  }
}

void check_savable(const std::string& path, const std::string& name, const Tensor& tensor) {
  if (name == kMetadata) fail("{}: the format reserves the name '{}'", path, name);
  if (!tensor.defined() || tensor.device() == Device::meta) {
    fail("{}: the tensor '{}' has no data to save", path, name);
  }
  if (!is_utf8(name)) fail("{}: the tensor name {} is not valid UTF-8", path, excerpt(name));
}

}  // namespace

SafetensorsHeader read_safetensors_header(const InputFile& file) {
  int64_t data_start = 0;
  const Json json = read_json_of_header(file, data_start);
  SafetensorsHeader header;
  for (const auto& [name, entry] : json.items()) {
    if (name == kMetadata) {
      check_metadata(file.path(), entry);
    } else {
      header[name] = read_entry(text("{}: the tensor '{}'", file.path(), name), entry, data_start);
    }
  }
  check_coverage(file, header, data_start);
  return header;
}

SafetensorsPlan plan_safetensors(const std::string& path,
                                 const std::map<std::string, Tensor>& tensors, bool is_checkpoint) {
  // transformers looks for the format.
  Json json = {{kMetadata, {{"format", "pt"}}}};
  SafetensorsPlan plan;
  int64_t offset = 0;
  // Wide types first, after a padded header: so each tensor is aligned for readers that map it.
  for (const int64_t width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (std::min<int64_t>(item_size(tensor.dtype()), 8) != width) continue;
      if (tensor.dtype() == DType::complex128 && !is_checkpoint) {
        fail(
            "{}: the tensor '{}' is complex128, which safetensors lacks; save its view_as_real, or "
            "a checkpoint",
            path, name);
      }
      check_savable(path, name, tensor);
      json[name] = {{"dtype", std::ranges::find(kTypes, tensor.dtype(), &TypeName::first)->second},
                    {"shape", std::vector<int64_t>(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
      offset += tensor.nbytes();
      plan.data.push_back(&tensor);
    }
  }
  std::string header = json.dump();
  const int64_t length = round_up(std::ssize(header), 8);
  if (length > kMostJsonBytes) {
    fail("{}: the header would have {} bytes, and the limit is {}; use several files", path, length,
         kMostJsonBytes);
  }
  header.resize(length, ' ');
  plan.prefix.resize(kLengthBytes);
  std::memcpy(plan.prefix.data(), &length, kLengthBytes);
  plan.prefix += header;
  return plan;
}

}  // namespace tessera::detail
