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
    if (std::ranges::any_of(kEndings, is_rank_file) || is_temporary_name(name, ".tmp")) {
      ::unlink(path_in(folder, name).c_str());
    }
  }
  if (!keep_data) ::rmdir(folder.c_str());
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

void refuse_foreign_index(const std::string& dir) {
  if (is_foreign_json(index_path(dir))) {
    fail("{}: this is not the index of a Tessera checkpoint; save into another folder",
         index_path(dir));
  }
}

void copy_checkpoint(const std::string& dir, const std::string& into) {
  const FolderLock lock(dir);
  const fs::path draft = fs::path(into).parent_path() / temporary_name(".copy");
  const auto copy = [&](const fs::path& name) {
    const fs::path from = fs::canonical(dir / name);
    std::error_code no_link;
    fs::create_hard_link(from, draft / name, no_link);
    if (!no_link) return;
    fs::copy_file(from, draft / name);
    sync_path(draft / name, 0);
  };
  try {
    make_folders(draft);
    for (const int64_t save : saves_in(dir)) {
      const std::string folder = data_folder(save);
      make_folders(draft / folder);
      for (const std::string& name : names_in(path_in(dir, folder))) {
        if (is_data_file(path_in(folder, name))) copy(path_in(folder, name));
      }
      sync_folder(draft / folder);
    }
    copy("index.json");
    sync_folder(draft);
    fs::rename(draft, into);
  } catch (const std::exception& error) {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
    fail("{}: cannot keep its checkpoint in {}: {}; move it, or save into another folder", dir,
         into, error.what());
  }
  sync_folder(fs::absolute(into).parent_path());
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

FolderUpdate::FolderUpdate(std::string dir) : dir_(std::move(dir)), lock_(dir_) {
  refuse_foreign_index(dir_);
  const std::vector<int64_t> taken = saves_in(dir_);
  save_ = taken.empty() ? 1 : std::ranges::max(taken) + 1;
  if (!is_data_file(rank_file(save_, 0, RankFile::data))) {
    fail("{}: no number follows {}; save into another folder", dir_, data_folder(save_ - 1));
  }
  const std::string folder = path_in(dir_, data_folder(save_));
  if (::mkdir(folder.c_str(), 0777) != 0) {
    fail("{}: cannot make the folder: {}", folder, std::generic_category().message(errno));
  }
}

FolderUpdate::~FolderUpdate() { remove_save(dir_, save_, committed_); }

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
