#pragma once

// A checkpoint's folder: index.json, and a folder data-N for each save, with files rank-R.*.
// The data folder of an older checkpoint also has the index that it had, as kept-index.json.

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
/// Whether a save writes a file of this name into its data folder, as data or in passing.
bool is_rank_file(std::string_view name, bool counting_data);
/// The N of a path that starts with data-N, or 0.
int64_t save_of(std::string_view path);
/// In no order.
std::vector<int64_t> saves_in(const std::string& dir);
/// In the data folder of an older checkpoint.
std::string older_index_path(const std::string& folder);
/// Where the data file `name` of the index at `path_of_index` lies.
std::string data_path(const std::string& path_of_index, const std::string& name);

void sync_file(const std::string& path);
/// Puts the names in a folder on the disk.
void sync_folder(const std::string& path);
void make_folders(const std::filesystem::path& path);
/// None if the folder cannot be read.
std::vector<std::string> names_in(const std::string& folder);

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

}  // namespace tessera::detail
