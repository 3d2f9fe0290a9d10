#include "tessera/checkpoint/detail/index.h"

#include <charconv>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/checkpoint/detail/coverage.h"
#include "tessera/checkpoint/detail/folder.h"
#include "tessera/checkpoint/detail/json.h"
#include "tessera/placements/mesh_dim_set.h"

namespace tessera::detail {
namespace {

using Json = nlohmann::json;

constexpr const char* kFormat = "tessera-checkpoint";
constexpr int kVersion = 2;
constexpr size_t kMostDims = 64;

/// Many readers of JSON would round a number of 64 bits.
std::string hex(uint64_t value) { return text("{:016x}", value); }

Json json_of(const Shape& shape) { return std::vector<int64_t>(shape.begin(), shape.end()); }

Json json_of(const StoredMesh& mesh) {
  Json runs = Json::array();
  for (const auto& [first, count, step] : mesh.runs) runs.push_back({first, count, step});
  return {{"shape", json_of(mesh.shape)}, {"ranks", runs}};
}

/// A list that holds each value once.
struct DistinctList {
  size_t place_of(const Json& value) {
    const auto [known, is_new] = places.emplace(value.dump(), list.size());
    if (is_new) list.push_back(value);
    return known->second;
  }

  Json list = Json::array();
  std::map<std::string, size_t> places;
};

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

  int64_t count(const Json& object, const std::string& key, int64_t most) const {
    return number(field(object, key, Json::value_t::number_unsigned), most);
  }

  /// The element of `list` that `object[key]` gives the place of.
  template <class T>
  T chosen(const Json& object, const std::string& key, const std::vector<T>& list) const {
    const int64_t place = count(object, key, INT64_MAX);
    expect(place < std::ssize(list), text("\"{}\" to be below {}", key, list.size()), place);
    return list[place];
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

  ListedPiece piece(const Json& json, const Shape& shape) const {
    ListedPiece made{field(json, "file", Json::value_t::string), {}, bits(json, "checksum")};
    expect(is_data_file(made.file), "a file data-N/rank-R.safetensors within this folder",
           made.file);
    const Json& dims = field(json, "runs", Json::value_t::array);
    expect(std::ssize(dims) == shape.size(), "runs for each dim", dims);
    for (int dim = 0; dim < shape.size(); ++dim) {
      made.indices.push_back(runs(dims[dim], shape[dim]));
    }
    return made;
  }

  StoredMesh mesh(const Json& json) const {
    StoredMesh made;
    const Json& shape = field(json, "shape", Json::value_t::array);
    expect(shape.size() <= kMaxMeshDims + 1, "the few dims of a mesh", shape);
    int64_t size = 1;
    for (const Json& extent : shape) {
      made.shape.push_back(number(extent, kMostCheckpointRanks / size));
      size *= made.shape.back();
      expect(size > 0, "a mesh that has ranks", shape);
    }
    const Json& runs = field(json, "ranks", Json::value_t::array);
    for (const Json& run : runs) {
      expect(run.is_array() && run.size() == 3 && run[2].is_number_integer() &&
                 std::abs(run[2].get<double>()) < kMostCheckpointRanks,
             "a first rank, a count and a step", run);
      const StoredMesh::Ranks ranks{number(run[0], kMostCheckpointRanks - 1), number(run[1], size),
                                    run[2].get<int64_t>()};
      const int64_t last = ranks.first + (ranks.count - 1) * ranks.step;
      expect(last >= 0 && last < kMostCheckpointRanks, "ranks of a world", run);
      made.runs.push_back(ranks);
      size -= ranks.count;
    }
    expect(size == 0, text("the ranks of a mesh of shape {}", made.shape), runs);
    return made;
  }

  /// Without where its data lies.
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

Reader tensor_reader(const Index& index, const std::string& name) {
  return {text("{}: the tensor '{}'", index.path, name)};
}

void read_version_1(const Json& tensors, Index& index) {
  for (const auto& [name, json] : tensors.items()) {
    const Reader reader = tensor_reader(index, name);
    IndexedTensor& tensor = index.tensors[name] = reader.tensor(json);
    for (const Json& listed : reader.field(json, "pieces", Json::value_t::array)) {
      tensor.pieces.push_back(reader.piece(listed, tensor.shape));
      index.save = save_of(tensor.pieces.back().file);
    }
    const std::string fault = coverage_fault(tensor);
    if (!fault.empty()) fail("{}: {}", reader.where, fault);
  }
}

void read_version_2(const Json& body, const Json& tensors, Index& index) {
  const Reader whole{index.path};
  index.save = whole.count(body, "save", INT64_MAX);
  index.id = whole.bits(body, "id");
  index.keep = std::max(1, static_cast<int>(whole.count(body, "keep", INT32_MAX)));
  std::vector<std::shared_ptr<const StoredMesh>> meshes;
  for (const Json& mesh : whole.field(body, "meshes", Json::value_t::array)) {
    meshes.push_back(std::make_shared<const StoredMesh>(whole.mesh(mesh)));
  }
  std::vector<std::shared_ptr<const std::string>> placements;
  for (const Json& line : whole.field(body, "placements", Json::value_t::array)) {
    whole.expect(line.is_string(), "placements as text", line);
    placements.push_back(std::make_shared<const std::string>(line.get<std::string>()));
  }
  for (const auto& [name, json] : tensors.items()) {
    const Reader reader = tensor_reader(index, name);
    IndexedTensor tensor = reader.tensor(json);
    tensor.mesh = reader.chosen(json, "mesh", meshes);
    tensor.placements = reader.chosen(json, "placements", placements);
    tensor.replica = reader.count(json, "replica", kMostCheckpointRanks);
    tensor.number = std::ssize(index.tensors);
    index.tensors[name] = std::move(tensor);
  }
}

}  // namespace

StoredMesh StoredMesh::of(const Shape& shape, const std::vector<int>& ranks) {
  StoredMesh mesh{shape, {}};
  for (size_t i = 0; i < ranks.size();) {
    Ranks run{ranks[i], 0, i + 1 < ranks.size() ? ranks[i + 1] - ranks[i] : 1};
    for (; i < ranks.size() && ranks[i] == run.first + run.count * run.step; ++i) ++run.count;
    mesh.runs.push_back(run);
  }
  return mesh;
}

std::vector<int> StoredMesh::ranks() const {
  std::vector<int> all;
  for (const auto& [first, count, step] : runs) {
    for (int64_t i = 0; i < count; ++i) all.push_back(static_cast<int>(first + i * step));
  }
  return all;
}

std::string index_text(const Index& index) {
  Json body = {{"save", index.save},
               {"id", hex(index.id)},
               {"keep", index.keep},
               {"tensors", Json::object()},
               {"values", Json::object()}};
  DistinctList meshes;
  DistinctList placements;
  for (const auto& [name, tensor] : index.tensors) {
    body["tensors"][name] = {{"dtype", to_string(tensor.dtype)},
                             {"shape", json_of(tensor.shape)},
                             {"mesh", meshes.place_of(json_of(*tensor.mesh))},
                             {"placements", placements.place_of(*tensor.placements)},
                             {"replica", tensor.replica}};
  }
  body["meshes"] = std::move(meshes.list);
  body["placements"] = std::move(placements.list);
  for (const auto& [name, value] : index.values) body["values"][name] = json_of(value);
  for (const GeneratorState& state : index.generators) {
    body["generators"].push_back({{"seed", hex(state.seed)}, {"draws", hex(state.draws)}});
  }
  const std::string compact = body.dump();
  return text(R"({{"format":"{}","version":{},"checksum":"{}","body":{}}}{})", kFormat, kVersion,
              hex(checksum(compact)), compact, "\n");
}

void write_index(const std::string& path, const Index& index) {
  const std::string whole = index_text(index);
  if (std::ssize(whole) > kMostJsonBytes) {
    fail("{}: the index would have {} bytes, and the limit is {}; save large data as tensors", path,
         whole.size(), kMostJsonBytes);
  }
  write_atomically(path, whole);
}

Index read_index(const std::string& path) {
  const Json json = read_json_object(path, RepeatedKeys::refuse);
  if (!has_our_format(json)) fail("{}: this is not the index of a Tessera checkpoint", path);
  const Reader reader{path};
  const Json& version = reader.field(json, "version", Json::value_t::number_unsigned);
  if (version != 1 && version != kVersion) {
    throw UnknownVersion(
        text("{}: the format has the version {}, and this release reads 1 to {}; use a newer one",
             path, excerpt(version), kVersion));
  }
  const Json& body = reader.field(json, "body", Json::value_t::object);
  Index index;
  index.version = version.get<int>();
  index.path = path;
  index.checksum = reader.bits(json, "checksum");
  if (checksum(body.dump()) != index.checksum) {
    fail("{}: the index is corrupt: its checksum does not fit its body", path);
  }
  const Json& tensors = reader.field(body, "tensors", Json::value_t::object);
  index.version == 1 ? read_version_1(tensors, index) : read_version_2(body, tensors, index);
  for (const auto& [name, value] : reader.field(body, "values", Json::value_t::object).items()) {
    index.values[name] = Reader{text("{}: the value '{}'", path, name)}.value(value);
  }
  for (const Json& state : reader.field(body, "generators", Json::value_t::array)) {
    index.generators.push_back({reader.bits(state, "seed"), reader.bits(state, "draws")});
  }
  if (index.generators.empty()) fail("{}: the state of the generator is missing", path);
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
