#pragma once

#include <optional>
#include <string>

#include "tessera/checkpoint/detail/folder.h"

namespace tessera::detail {

/// Refuses a folder whose index.json belongs to something else, or that is an older checkpoint.
void refuse_foreign_index(const std::string& dir);

/// Leaves only the newest. How many the folder is to keep stays as it is.
void remove_older_checkpoints(const std::string& dir);
/// Makes the new folder `into` a checkpoint like that in `dir`, which later saves into `dir` leave
/// alone. The two share their data where the file system has hard links.
void copy_checkpoint(const std::string& dir, const std::string& into);

/// The right to replace the checkpoint in a folder, which the first rank holds during a save.
/// Unless it is committed, the save's files go when this does.
class FolderUpdate {
 public:
  /// Makes `dir`, and in it the data folder of a new save.
  explicit FolderUpdate(std::string dir, std::optional<int> keep = {});
  FolderUpdate(const FolderUpdate&) = delete;
  FolderUpdate& operator=(const FolderUpdate&) = delete;
  ~FolderUpdate();

  int64_t save() const { return save_; }
  /// How many checkpoints the folder is to keep.
  int keep() const { return keep_; }
  /// Makes the save's `RankFile::index` the folder's index. Only when that is on the disk does it
  /// remove the checkpoints that are not to be kept, and what unfinished saves have left.
  void commit();

 private:
  std::string dir_;
  FolderLock lock_;
  int64_t save_ = 0;
  /// The save that index.json names now, or 0 if there is none or it is damaged.
  int64_t replaced_ = 0;
  int keep_ = 1;
  bool committed_ = false;
};

}  // namespace tessera::detail
