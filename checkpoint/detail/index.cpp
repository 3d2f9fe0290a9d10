#include "tessera/checkpoint/detail/index.h"

#include <charconv>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/checkpoint/detail/folder.h"
#include "tessera/checkpoint/detail/json.h"

namespace tessera::detail {
namespace {

using Json = nlohmann::json;

constexpr const char* kFormat = "tessera-checkpoint";
constexpr int kVersion = 1;
constexpr size_t kMostDims = 64;

/// Many readers of JSON would round a number of 64 bits.
std::string hex(uint64_t value) { return text("{:016x}", value); }

Json json_of(const IndexedTensor& tensor) {
  Json pieces = Json::array();
  for (const StoredPiece& piece : tensor.pieces) {
    Json dims = Json::array();
    for (const Runs& runs : piece.indices) {
      Json& list = dims.emplace_back(Json::array());
      for (const Run run : runs) list.push_back(Json::array({run.begin, run.end}));
    }
    pieces.push_back({{"file", piece.file}, {"runs", dims}, {"checksum", hex(piece.checksum)}});
  }
  return {{"dtype", to_string(tensor.dtype)},
          {"shape", std::vector<int64_t>(tensor.shape.begin(), tensor.shape.end())},
          {"pieces", pieces}};
}

Json json_of(const IndexedValue& value) {
  if (const auto* number = std::get_if<int64_t>(&value)) return *number;
  const auto& bytes = std::get<std::string>(value);
  return is_utf8(bytes) ? Json(bytes) : Json(std::vector<uint8_t>(bytes.begin(), bytes.end()));
}

/// Takes JSON apart. Errors start with `where`.
struct Reader {
  void expect(bool holds, std::string_view what, const Json& found) const {
    if (!holds) fail("{}: expected {}, but found {}", where, what, excerpt(found));
  }

  const Json& field(const Json& object, const std::string& key, Json::value_t type) const {
    if (!object.contains(key)) fail("{}: \"{}\" is missing from {}", where, key, excerpt(object));
    const Json& found = object[key];
    if (found.type() != type) {
      expect(false, text("\"{}\" to be of type {}", key, Json(type).type_name()), found);
    }
    return found;
  }

  int64_t number(const Json& value, uint64_t most) const {
    if (!value.is_number_unsigned() || value.get<uint64_t>() > most) {
      expect(false, text("a whole number from 0 to {}", most), value);
    }
    return value.get<int64_t>();
  }

  uint64_t bits(const Json& object, const std::string& key) const {
    const auto digits = field(object, key, Json::value_t::string).get<std::string>();
    uint64_t value = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
    expect(hex(value) == digits, "16 hexadecimal digits", digits);
    return value;
  }

  Runs runs(const Json& list, int64_t extent) const {
    expect(list.is_array() && !list.empty(), "a list of runs", list);
    Runs all;
    int64_t reached = 0;
    for (const Json& pair : list) {
      expect(pair.is_array() && pair.size() == 2, "a begin and an end", pair);
      const Run run{number(pair[0], extent), number(pair[1], extent)};
      expect(reached <= run.begin && run.begin < run.end, "ascending runs, none empty", list);
      all.append(run);
      reached = run.end;
    }
    return all;
  }

  StoredPiece piece(const Json& json, const Shape& shape) const {
    StoredPiece made{field(json, "file", Json::value_t::string), {}, bits(json, "checksum")};
    expect(is_data_file(made.file), "a file data-N/rank-R.safetensors within this folder",
           made.file);
    const Json& dims = field(json, "runs", Json::value_t::array);
    expect(std::ssize(dims) == shape.size(), "runs for each dim", dims);
    for (int dim = 0; dim < shape.size(); ++dim) {
      made.indices.push_back(runs(dims[dim], shape[dim]));
    }
    return made;
  }

  IndexedTensor tensor(const Json& json) const {
    IndexedTensor made;
    const Json& dtype = field(json, "dtype", Json::value_t::string);
    try {
      made.dtype = parse_dtype(dtype.get<std::string>());
    } catch (const Error&) {
      expect(false, "a dtype", dtype);
    }
    const Json& shape = field(json, "shape", Json::value_t::array);
    expect(shape.size() <= kMostDims, "at most 64 dims", shape);
    for (const Json& extent : shape) made.shape.push_back(number(extent, uint64_t{1} << 59));
    check_shape(where, made.shape);
    for (const Json& listed : field(json, "pieces", Json::value_t::array)) {
      made.pieces.push_back(piece(listed, made.shape));
    }
    return made;
  }

  IndexedValue value(const Json& json) const {
    if (json.is_string()) return json.get<std::string>();
    if (json.is_number_unsigned()) return number(json, INT64_MAX);
    if (json.is_number_integer()) return json.get<int64_t>();
    expect(json.is_array(), "a whole number, a string or a list of bytes", json);
    std::string bytes;
    for (const Json& byte : json) bytes += static_cast<char>(number(byte, 255));
    return bytes;
  }

  std::string where;
};

bool has_our_format(const Json& json) {
  return json.contains("format") && json["format"] == kFormat;
}

}  // namespace

void write_index(const std::string& path, const Index& index) {
  Json body = {{"tensors", Json::object()}, {"values", Json::object()}};
  for (const auto& [name, tensor] : index.tensors) body["tensors"][name] = json_of(tensor);
  for (const auto& [name, value] : index.values) body["values"][name] = json_of(value);
  for (const GeneratorState& state : index.generators) {
    body["generators"].push_back({{"seed", hex(state.seed)}, {"draws", hex(state.draws)}});
  }
  const std::string compact = body.dump();
  const std::string whole = text(R"({{"format":"{}","version":{},"checksum":"{}","body":{}}}{})",
                                 kFormat, kVersion, hex(checksum(compact)), compact, "\n");
  if (std::ssize(whole) > kMostJsonBytes) {
    fail("{}: the index would have {} bytes, and the limit is {}; save large data as tensors", path,
         whole.size(), kMostJsonBytes);
  }
  write_atomically(path, whole);
}

Index read_manifest(const std::string& path) {
  const Json json = read_json_object(path, RepeatedKeys::refuse);
  if (!has_our_format(json)) fail("{}: this is not the index of a Tessera checkpoint", path);
  const Reader reader{path};
  const Json& version = reader.field(json, "version", Json::value_t::number_unsigned);
  if (version != kVersion) {
    fail("{}: the format has the version {}, and this release reads only {}; use a newer one", path,
         excerpt(version), kVersion);
  }
  const Json& body = reader.field(json, "body", Json::value_t::object);
  Index index;
  index.checksum = reader.bits(json, "checksum");
  if (checksum(body.dump()) != index.checksum) {
    fail("{}: the index is corrupt: its checksum does not fit its body", path);
  }
  for (const auto& [name, tensor] : reader.field(body, "tensors", Json::value_t::object).items()) {
    index.tensors[name] = Reader{text("{}: the tensor '{}'", path, name)}.tensor(tensor);
  }
  for (const auto& [name, value] : reader.field(body, "values", Json::value_t::object).items()) {
    index.values[name] = Reader{text("{}: the value '{}'", path, name)}.value(value);
  }
  for (const Json& state : reader.field(body, "generators", Json::value_t::array)) {
    index.generators.push_back({reader.bits(state, "seed"), reader.bits(state, "draws")});
  }
  if (index.generators.empty()) fail("{}: the state of the generator is missing", path);
  return index;
}

Index read_index(const std::string& path) {
  Index index = read_manifest(path);
  for (const auto& [name, tensor] : index.tensors) {
    const std::string fault = coverage_fault(tensor);
    if (!fault.empty()) fail("{}: the tensor '{}': {}", path, name, fault);
  }
  return index;
}

bool is_foreign_json(const std::string& path) {
  try {
    return !has_our_format(read_json_object(path, RepeatedKeys::keep_last));
  } catch (const Error&) {
    return false;
  }
}

}  // namespace tessera::detail
