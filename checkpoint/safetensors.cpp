#include "tessera/checkpoint/safetensors.h"

#include <algorithm>
#include <atomic>
#include <filesystem>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/json.h"
#include "tessera/checkpoint/detail/safetensors_data.h"
#include "tessera/tensor/detail/region.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using detail::fail;
using detail::InputFile;

struct Entry {
  std::shared_ptr<const InputFile> file;
  detail::StoredTensor stored;
};
using Entries = std::map<std::string, Entry>;

std::string weights_in_folder(const fs::path& folder) {
  std::error_code ignored;
  // A dangling link counts, so that the error names it.
  const auto holds = [&](const char* name) {
    return fs::exists(fs::symlink_status(folder / name, ignored));
  };
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (holds(name)) return (folder / name).string();
  }
  const bool pickled = holds("pytorch_model.bin") || holds("pytorch_model.bin.index.json");
  fail("{}: the folder has neither model.safetensors nor model.safetensors.index.json{}",
       folder.string(),
       pickled ? "; convert its .bin weights by loading them with transformers and calling "
                 "save_pretrained"
               : "");
}

Entries open_file(const std::string& path) {
  const auto file = std::make_shared<const InputFile>(path);
  Entries entries;
  for (auto& [name, stored] : detail::read_safetensors_header(*file)) {
    entries[name] = {file, std::move(stored)};
  }
  return entries;
}

/// Goes by the spelling alone: in Hugging Face's cache every file is a link to another folder.
bool stays_in_folder(const fs::path& path) {
  return !path.empty() && path.is_relative() && path.native().find('\0') == std::string::npos &&
         std::ranges::find(path, "..") == path.end();
}

Entries open_index(const std::string& path) {
  const nlohmann::json index = detail::read_json_object(path, detail::RepeatedKeys::refuse);
  const auto places = index.find("weight_map");
  if (places == index.end() || !places->is_object()) {
    fail("{}: this is no safetensors index: it lacks the object weight_map", path);
  }
  std::map<std::string, Entries> files;
  Entries entries;
  for (const auto& [name, place] : places->items()) {
    if (!place.is_string() || !stays_in_folder(place.get<std::string>())) {
      fail("{}: the tensor '{}' is said to lie in {}, which is not a file within this folder", path,
           name, detail::excerpt(place));
    }
    const std::string file = (fs::path(path).parent_path() / place.get<std::string>()).string();
    if (std::error_code ignored; !files.contains(file)) {
      if (!fs::exists(file, ignored)) {
        fail("{}: the file is missing; {} places the tensor '{}' in it", file, path, name);
      }
      files[file] = open_file(file);
    }
    auto found = files[file].extract(name);
    if (!found) fail("{}: there is no tensor '{}', though {} places it here", file, name, path);
    entries.insert(std::move(found));
  }
  return entries;
}

}  // namespace

struct SafetensorsReader::State {
  std::string path;
  Entries entries;
  std::atomic<int64_t> bytes_read = 0;

  const Entry& at(const std::string& name) const {
    const auto found = entries.find(name);
    if (found == entries.end()) fail("{}: there is no tensor '{}'", path, name);
    return found->second;
  }
};

SafetensorsReader SafetensorsReader::open(const std::string& path) {
  auto state = std::make_shared<State>();
  std::error_code ignored;
  state->path = fs::is_directory(path, ignored) ? weights_in_folder(path) : path;
  state->entries =
      state->path.ends_with(".json") ? open_index(state->path) : open_file(state->path);
  return SafetensorsReader(std::move(state));
}

std::vector<std::string> SafetensorsReader::names() const {
  std::vector<std::string> names;
  names.reserve(state_->entries.size());
  for (const auto& entry : state_->entries) names.push_back(entry.first);
  return names;
}

bool SafetensorsReader::contains(const std::string& name) const {
  return state_->entries.contains(name);
}

TensorInfo SafetensorsReader::info(const std::string& name) const {
  const detail::StoredTensor& stored = state_->at(name).stored;
  if (!stored.dtype) {
    fail("{}: the tensor '{}' has the dtype {}, which Tessera lacks; convert it, to F32 or I64 say",
         file_of(name), name, stored.type);
  }
  return {*stored.dtype, stored.shape};
}

const std::string& SafetensorsReader::file_of(const std::string& name) const {
  return state_->at(name).file->path();
}

Tensor SafetensorsReader::read(const std::string& name) const {
  return read(name, select_all(info(name).shape));
}

Tensor SafetensorsReader::read(const std::string& name, const Selection& selection) const {
  const TensorInfo whole = info(name);
  detail::check_selection(detail::text("{}: the tensor '{}'", file_of(name), name), selection,
                          whole.shape);
  const Entry& entry = state_->at(name);
  Tensor part = detail::read_selection(*entry.file, name, entry.stored, selection);
  state_->bytes_read += part.nbytes();
  return part;
}

int64_t SafetensorsReader::bytes_read() const { return state_->bytes_read; }

void save_safetensors(const std::string& path, const std::map<std::string, Tensor>& tensors) {
  detail::write_safetensors(path, detail::plan_safetensors(path, tensors));
}

}  // namespace tessera
