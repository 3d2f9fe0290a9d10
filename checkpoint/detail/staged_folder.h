#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tessera/checkpoint/detail/folder.h"

namespace tessera::detail {

/// Several files that are written aside, and take the place of those in a folder all at once. The
/// folder's other files stay.
///
/// No call renames several files. So each old one first becomes a link to itself by way of one
/// shared link, then that link is turned to the new files, and last these replace their links.
class StagedFolder {
 public:
  /// Makes `dir` if need be, and keeps other jobs from saving into it.
  explicit StagedFolder(const std::string& dir);
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;
  ~StagedFolder();

  /// Where to write what is to become `name`, a file or a folder.
  std::string path_of(const std::string& name) const;
  /// Replaces each of `names`, and removes those that were not written. On a file system without
  /// links the last name is absent meanwhile, so it should be one that every reader needs.
  void commit(const std::vector<std::string>& names);

 private:
  bool link_old_files(const std::vector<std::string>& names) const;
  void set_folder_aside(const std::string& name) const;
  void put_link(const std::filesystem::path& path, const std::filesystem::path& target) const;

  FolderLock lock_;
  std::filesystem::path dir_;
  std::filesystem::path stage_;
  /// From then on the folder needs what is staged.
  bool committing_ = false;
};

}  // namespace tessera::detail
