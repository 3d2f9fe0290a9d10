#include "tessera/checkpoint/detail/folder_update.h"

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include <sys/stat.h>
#include <unistd.h>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/checkpoint/detail/files.h"
#include "tessera/checkpoint/detail/index.h"
#include "tessera/checkpoint/detail/older_checkpoints.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

/// Removes only what a save writes, and follows no link. What stays is tried again by the next.
void remove_save(const std::string& dir, int64_t save, bool keep_data) {
  const std::string folder = path_in(dir, data_folder(save));
  if (std::error_code ignored; fs::is_symlink(folder, ignored)) return;
  // Its index goes first, so that a half-removed save does not pass for a checkpoint.
  if (!keep_data && ::unlink(older_index_path(folder).c_str()) != 0 && errno != ENOENT) return;
  for (const std::string& name : names_in(folder)) {
    if (is_rank_file(name, !keep_data)) ::unlink(path_in(folder, name).c_str());
  }
  if (!keep_data) ::rmdir(folder.c_str());
}

/// Copies the folder's index, of whatever version, beside its data.
void keep_index(const std::string& dir, int64_t save) {
  const InputFile index(index_path(dir));
  const std::string folder = path_in(dir, data_folder(save));
  write_atomically(older_index_path(folder), index.read(0, index.size(), "the index"));
  sync_folder(folder);
}

}  // namespace

void refuse_foreign_index(const std::string& dir) {
  if (is_older_checkpoint(dir)) {
    fail(
        "{}: this is an older checkpoint, which loads but takes no saves; save into another folder",
        dir);
  }
  if (is_foreign_json(index_path(dir))) {
    fail("{}: this is not the index of a Tessera checkpoint; save into another folder",
         index_path(dir));
  }
}

void remove_older_checkpoints(const std::string& dir) {
  const FolderLock lock(dir);
  const int64_t newest = read_index(index_path(dir)).save;
  for (const int64_t save : older_saves(dir)) {
    if (save != newest) remove_save(dir, save, false);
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
    sync_file(draft / name);
  };
  try {
    make_folders(draft);
    for (const int64_t save : saves_in(dir)) {
      const std::string folder = data_folder(save);
      make_folders(draft / folder);
      for (const std::string& name : names_in(path_in(dir, folder))) {
        if (is_data_file(path_in(folder, name))) copy(path_in(folder, name));
      }
      if (is_older_checkpoint(path_in(dir, folder))) copy(older_index_path(folder));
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

FolderUpdate::FolderUpdate(std::string dir, std::optional<int> keep)
    : dir_(std::move(dir)), lock_(dir_) {
  refuse_foreign_index(dir_);
  const std::vector<int64_t> taken = saves_in(dir_);
  const int64_t last = taken.empty() ? 0 : std::ranges::max(taken);
  try {
    const Index index = read_index(index_path(dir_));
    // An index of version 1 that has no data does not name its folder, and any will do.
    replaced_ = index.save != 0 ? index.save : last;
    if (std::ranges::count(taken, replaced_) == 0) replaced_ = 0;
    keep_ = keep.value_or(index.keep);
  } catch (const Error&) {
    // With no index to say how many are wanted, no older checkpoint goes.
    keep_ = keep.value_or(1 + static_cast<int>(older_saves(dir_).size()));
  }
  save_ = last + 1;
  if (!is_data_file(rank_file(save_, 0, RankFile::data))) {
    fail("{}: no number follows {}; save into another folder", dir_, data_folder(last));
  }
  const std::string folder = path_in(dir_, data_folder(save_));
  if (::mkdir(folder.c_str(), 0777) != 0) {
    fail("{}: cannot make the folder: {}", folder, std::generic_category().message(errno));
  }
}

FolderUpdate::~FolderUpdate() { remove_save(dir_, save_, committed_); }

void FolderUpdate::commit() {
  if (keep_ > 1 && replaced_ != 0) keep_index(dir_, replaced_);
  // The data's names must be on the disk before the index is, and that before the old data goes.
  sync_folder(dir_);
  std::error_code error;
  fs::rename(path_in(dir_, rank_file(save_, 0, RankFile::index)), index_path(dir_), error);
  if (error) fail("{}: cannot write the file: {}", index_path(dir_), error.message());
  committed_ = true;
  sync_folder(dir_);
  // Someone who has gone back to an earlier checkpoint has given up the later ones.
  std::vector<int64_t> kept = older_saves(dir_);
  if (replaced_ != 0) std::erase_if(kept, [this](int64_t save) { return save > replaced_; });
  kept.resize(std::min<size_t>(kept.size(), keep_ - 1));
  std::ranges::sort(kept);
  for (const int64_t save : saves_in(dir_)) {
    if (save < save_ && !std::ranges::binary_search(kept, save)) remove_save(dir_, save, false);
  }
}

}  // namespace tessera::detail
