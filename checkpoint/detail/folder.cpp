#include "tessera/checkpoint/detail/folder.h"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <optional>
#include <vector>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/atomic_file.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOlderIndex = "kept-index.json";
/// In the order of RankFile.
constexpr std::string_view kEndings[] = {".safetensors", ".manifest", ".busy", ".index"};

/// The number in `name`, if that is `start`, a number as we write it, and `end`.
std::optional<int64_t> number_in(std::string_view name, std::string_view start,
                                 std::string_view end) {
  if (name.size() <= start.size() + end.size() || !name.starts_with(start) ||
      !name.ends_with(end)) {
    return std::nullopt;
  }
  const std::string digits(name.substr(start.size(), name.size() - start.size() - end.size()));
  if (digits.size() > 18 || digits.find_first_not_of("0123456789") != std::string::npos ||
      (digits.size() > 1 && digits[0] == '0')) {
    return std::nullopt;
  }
  return std::stoll(digits);
}

void require_path(const std::string& dir) {
  if (dir.empty()) fail("checkpoint: the path of the folder is empty");
}

int open_path(const std::string& path, int flags) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | flags);
  if (descriptor < 0) fail("{}: cannot open it: {}", path, std::generic_category().message(errno));
  return descriptor;
}

void sync_path(const std::string& path, int flags) {
  const int descriptor = open_path(path, flags);
  const int error = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  // Some file systems cannot sync a folder, and need not.
  if (error != 0 && error != EINVAL) {
    fail("{}: cannot sync it: {}", path, std::generic_category().message(error));
  }
}

}  // namespace

std::string path_in(const std::string& dir, const std::string& name) {
  return (fs::path(dir) / name).string();
}

std::string index_path(const std::string& dir) {
  require_path(dir);
  return path_in(dir, "index.json");
}

std::string data_folder(int64_t save) { return text("data-{}", save); }

std::string rank_file(int64_t save, int rank, RankFile kind) {
  return text("{}/rank-{}{}", data_folder(save), rank, kEndings[static_cast<int>(kind)]);
}

bool is_data_file(std::string_view name) {
  const size_t slash = name.find('/');
  return slash != std::string_view::npos && number_in(name.substr(0, slash), "data-", "") &&
         number_in(name.substr(slash + 1), "rank-", kEndings[0]);
}

bool is_rank_file(std::string_view name, bool counting_data) {
  const auto ends_in = [&](std::string_view end) {
    return (counting_data || end != kEndings[0]) && number_in(name, "rank-", end).has_value();
  };
  return std::ranges::any_of(kEndings, ends_in) || is_temporary_name(name, ".tmp");
}

int64_t save_of(std::string_view path) {
  return number_in(path.substr(0, path.find('/')), "data-", "").value_or(0);
}

std::vector<int64_t> saves_in(const std::string& dir) {
  std::vector<int64_t> saves;
  for (const std::string& name : names_in(dir)) {
    if (const auto save = number_in(name, "data-", "")) saves.push_back(*save);
  }
  return saves;
}

std::string older_index_path(const std::string& folder) { return path_in(folder, kOlderIndex); }

std::string data_path(const std::string& path_of_index, const std::string& name) {
  const fs::path index = path_of_index;
  return index.parent_path() /
         (index.filename() == kOlderIndex ? fs::path(name).filename() : fs::path(name));
}

void sync_file(const std::string& path) { sync_path(path, 0); }

void sync_folder(const std::string& path) { sync_path(path, O_DIRECTORY); }

void make_folders(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) return;
  const fs::path parent = path.has_parent_path() ? path.parent_path() : ".";
  if (parent != path) make_folders(parent);
  fs::create_directory(path, error);
  if (error) fail("{}: cannot make the folder: {}", path.string(), error.message());
  sync_folder(parent.string());
}

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); at != fs::directory_iterator();
       at.increment(error)) {
    names.push_back(at->path().filename().string());
  }
  return names;
}

FolderLock::FolderLock(const std::string& dir) {
  require_path(dir);
  make_folders(dir);
  descriptor_ = open_path(dir, O_DIRECTORY);
  // Where the file system has no locks, we go without.
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    ::close(descriptor_);
    fail("{}: another job is saving into this folder; give each job its own", dir);
  }
}

FolderLock::~FolderLock() {
  // Closing is not enough while a forked child has the descriptor too.
  ::flock(descriptor_, LOCK_UN);
  ::close(descriptor_);
}

}  // namespace tessera::detail
