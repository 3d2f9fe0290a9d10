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
#include "tessera/checkpoint/detail/index.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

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

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); at != fs::directory_iterator();
       at.increment(error)) {
    names.push_back(at->path().filename().string());
  }
  return names;
}

std::vector<int64_t> saves_in(const std::string& dir) {
  std::vector<int64_t> saves;
  for (const std::string& name : names_in(dir)) {
    if (const auto save = number_in(name, "data-", "")) saves.push_back(*save);
  }
  return saves;
}

/// Removes only what a save writes, and follows no link. What stays is tried again by the next.
void remove_save(const std::string& dir, int64_t save, bool keep_data) {
  const std::string folder = path_in(dir, data_folder(save));
  if (std::error_code ignored; fs::is_symlink(folder, ignored)) return;
  for (const std::string& name : names_in(folder)) {
    const auto is_rank_file = [&](std::string_view end) {
      return number_in(name, "rank-", end).has_value();
    };
    if (keep_data && is_rank_file(kEndings[0])) continue;
    if (std::ranges::any_of(kEndings, is_rank_file) ||
        (name.starts_with(".tessera-") && name.ends_with(".tmp"))) {
      ::unlink(path_in(folder, name).c_str());
    }
  }
  if (!keep_data) ::rmdir(folder.c_str());
}

void make_folders(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) return;
  const fs::path parent = path.has_parent_path() ? path.parent_path() : ".";
  if (parent != path) make_folders(parent);
  fs::create_directory(path, error);
  if (error) fail("{}: cannot make the folder: {}", path.string(), error.message());
  sync_folder(parent.string());
}

int open_folder(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) {
    fail("{}: cannot open the folder: {}", path, std::generic_category().message(errno));
  }
  return descriptor;
}

}  // namespace

std::string path_in(const std::string& dir, const std::string& name) {
  return (fs::path(dir) / name).string();
}

std::string index_path(const std::string& dir) {
  if (dir.empty()) fail("checkpoint: the path of the folder is empty");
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

void sync_folder(const std::string& path) {
  const int descriptor = open_folder(path);
  const int error = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  // Some file systems cannot sync a folder, and need not.
  if (error != 0 && error != EINVAL) {
    fail("{}: cannot sync the folder: {}", path, std::generic_category().message(error));
  }
}

FolderUpdate::FolderUpdate(std::string dir) : dir_(std::move(dir)) {
  if (is_foreign_json(index_path(dir_))) {
    fail("{}: this is not the index of a Tessera checkpoint; save into another folder",
         index_path(dir_));
  }
  make_folders(dir_);
  lock_ = open_folder(dir_);
  try {
    // Where the file system has no locks, we go without.
    if (::flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      fail("{}: another job is saving into this folder; give each job its own", dir_);
    }
    const std::vector<int64_t> taken = saves_in(dir_);
    save_ = taken.empty() ? 1 : std::ranges::max(taken) + 1;
    if (!is_data_file(rank_file(save_, 0, RankFile::data))) {
      fail("{}: no number follows {}; save into another folder", dir_, data_folder(save_ - 1));
    }
    const std::string folder = path_in(dir_, data_folder(save_));
    if (::mkdir(folder.c_str(), 0777) != 0) {
      fail("{}: cannot make the folder: {}", folder, std::generic_category().message(errno));
    }
  } catch (...) {
    unlock();
    throw;
  }
}

FolderUpdate::~FolderUpdate() {
  remove_save(dir_, save_, committed_);
  unlock();
}

void FolderUpdate::unlock() const {
  // Closing is not enough while a forked child has the descriptor too.
  ::flock(lock_, LOCK_UN);
  ::close(lock_);
}

void FolderUpdate::commit() {
  // The data's names must be on the disk before the index is, and that before the old data goes.
  sync_folder(dir_);
  std::error_code error;
  fs::rename(path_in(dir_, rank_file(save_, 0, RankFile::index)), index_path(dir_), error);
  if (error) fail("{}: cannot write the file: {}", index_path(dir_), error.message());
  committed_ = true;
  sync_folder(dir_);
  for (const int64_t save : saves_in(dir_)) {
    if (save < save_) remove_save(dir_, save, false);
  }
}

}  // namespace tessera::detail
