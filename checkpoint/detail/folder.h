#pragma once

// A checkpoint's folder: index.json, and a folder data-N for each save, with files rank-R.*.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::detail {

/// A rank's shards; its list of them; a sign that it is still at work; the index before its commit.
enum class RankFile { data, manifest, busy, index };

std::string path_in(const std::string& dir, const std::string& name);
std::string index_path(const std::string& dir);
/// From the checkpoint's folder, as is the next.
std::string data_folder(int64_t save);
std::string rank_file(int64_t save, int rank, RankFile kind);
/// Whether `name` is what `rank_file` gives for data, and so cannot leave the folder.
bool is_data_file(std::string_view name);

/// Puts the names in a folder on the disk.
void sync_folder(const std::string& path);
void make_folders(const std::filesystem::path& path);
/// None if the folder cannot be read.
std::vector<std::string> names_in(const std::string& folder);

/// Refuses a folder whose index.json belongs to something else.
void refuse_foreign_index(const std::string& dir);
/// Makes the new folder `into` a checkpoint like that in `dir`, which later saves into `dir` leave
/// alone. The two share their data where the file system has hard links.
void copy_checkpoint(const std::string& dir, const std::string& into);

/// Makes a folder if need be, and keeps other jobs from saving into it.
class FolderLock {
 public:
  explicit FolderLock(const std::string& dir);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  int descriptor_;
};

/// The right to replace the checkpoint in a folder, which the first rank holds during a save.
/// Unless it is committed, the save's files go when this does.
class FolderUpdate {
 public:
  /// Makes `dir`, and in it the data folder of a new save.
  explicit FolderUpdate(std::string dir);
  FolderUpdate(const FolderUpdate&) = delete;
  FolderUpdate& operator=(const FolderUpdate&) = delete;
  ~FolderUpdate();

  int64_t save() const { return save_; }
  /// Makes the save's `RankFile::index` the folder's index, and then removes all other saves.
  void commit();

 private:
  std::string dir_;
  FolderLock lock_;
  int64_t save_ = 0;
  bool committed_ = false;
};

}  // namespace tessera::detail
