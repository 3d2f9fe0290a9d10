#include "tessera/checkpoint/safetensors.h"

#include <algorithm>
#include <atomic>
#include <filesystem>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/checkpoint/detail/json.h"
#include "tessera/checkpoint/detail/safetensors_header.h"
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

/// Reads the selected elements in row-major order, with one call for each stretch of the file.
class SelectionReader {
 public:
  SelectionReader(const std::string& name, const Entry& entry, const Selection& selection)
      : what_(detail::text("the tensor '{}'", name)),
        entry_(entry),
        selection_(selection),
        item_(item_size(*entry.stored.dtype)),
        strides_(detail::row_major_strides(entry.stored.shape)),
        last_cut_(entry.stored.shape.size() - 1) {
    while (last_cut_ >= 0 && selection[last_cut_].size() == entry.stored.shape[last_cut_]) {
      --last_cut_;
    }
  }

  void read(std::byte* into) {
    into_ = into;
    if (last_cut_ < 0) {
      add({0, numel(entry_.stored.shape)});
    } else {
      walk(0, 0);
    }
    flush();
  }

 private:
  void walk(int dim, int64_t base) {
    const int64_t stride = strides_[dim];
    for (const Run run : selection_[dim]) {
      if (dim == last_cut_) {
        add({base + run.begin * stride, base + run.end * stride});
      } else {
        for (int64_t i = run.begin; i < run.end; ++i) walk(dim + 1, base + i * stride);
      }
    }
  }

  void add(Run elements) {
    if (elements.begin != pending_.end) {
      flush();
      pending_.begin = elements.begin;
    }
    pending_.end = elements.end;
  }

  void flush() {
    const int64_t count = pending_.size() * item_;
    entry_.file->read(entry_.stored.bytes.begin + pending_.begin * item_, count, into_, what_);
    into_ += count;
  }

  std::string what_;
  const Entry& entry_;
  const Selection& selection_;
  int64_t item_;
  Shape strides_;
  /// The dims after this one are selected whole.
  int last_cut_;
  Run pending_;
  std::byte* into_ = nullptr;
};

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
  Tensor part = Tensor::empty(shape_of(selection), whole.dtype);
  if (part.numel() == 0) return part;
  std::byte* bytes = part.mutable_bytes();
  SelectionReader(name, state_->at(name), selection).read(bytes);
  if (whole.dtype == DType::boolean) {
    // Kernels rely on a bool being 0 or 1.
    std::replace_if(
        bytes, bytes + part.nbytes(), [](std::byte b) { return b > std::byte{1}; }, std::byte{1});
  }
  state_->bytes_read += part.nbytes();
  return part;
}

int64_t SafetensorsReader::bytes_read() const { return state_->bytes_read; }

void save_safetensors(const std::string& path, const std::map<std::string, Tensor>& tensors) {
  const detail::SafetensorsPlan plan = detail::plan_safetensors(path, tensors);
  detail::AtomicFile file(path);
  file.write(plan.prefix.data(), std::ssize(plan.prefix));
  for (const Tensor* tensor : plan.data) {
    const Tensor dense = tensor->to(Device::cpu).contiguous();
    file.write(dense.bytes(), dense.nbytes());
  }
  file.commit();
}

}  // namespace tessera
