#pragma once

// A checkpoint's folder: index.json, and a folder data-N for each save, with files rank-R.*.

#include <cstdint>
#include <string>
#include <string_view>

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
  void unlock() const;

  std::string dir_;
  int lock_ = -1;
  int64_t save_ = 0;
  bool committed_ = false;
};

}  // namespace tessera::detail
