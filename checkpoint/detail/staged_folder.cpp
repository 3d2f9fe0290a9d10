#include "tessera/checkpoint/detail/staged_folder.h"

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/atomic_file.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEnding = ".staged";

}  // namespace

StagedFolder::StagedFolder(const std::string& dir)
    : lock_(dir), dir_(dir), stage_(dir_ / temporary_name(kEnding)) {
  make_folders(stage_ / "new");
}

StagedFolder::~StagedFolder() {
  if (std::error_code ignored; !committing_) fs::remove_all(stage_, ignored);
}

std::string StagedFolder::path_of(const std::string& name) const { return stage_ / "new" / name; }

void StagedFolder::commit(const std::vector<std::string>& names) try {
  sync_folder(stage_ / "new");
  make_folders(stage_ / "old");
  const bool has_links = link_old_files(names);
  committing_ = true;
  if (has_links) {
    for (const std::string& name : names) {
      set_folder_aside(name);
      put_link(dir_ / name, stage_.filename() / "current" / name);
    }
    sync_folder(dir_);
    put_link(stage_ / "current", "new");
    sync_folder(stage_);
  } else {
    fs::remove(dir_ / names.back());
  }
  for (const std::string& name : names) {
    set_folder_aside(name);
    if (!fs::is_regular_file(path_of(name))) fs::remove(dir_ / name);
    if (fs::exists(path_of(name))) fs::rename(path_of(name), dir_ / name);
  }
  sync_folder(dir_);
  // Jobs that were killed have left theirs too.
  for (const std::string& name : names_in(dir_)) {
    if (std::error_code ignored; is_temporary_name(name, kEnding)) {
      fs::remove_all(dir_ / name, ignored);
    }
  }
} catch (const fs::filesystem_error& error) {
  fail("{}: cannot put the new files in place: {}; those that remain are in {}", dir_.string(),
       error.code().message(), path_of(""));
}

bool StagedFolder::link_old_files(const std::vector<std::string>& names) const {
  try {
    for (const std::string& name : names) {
      const fs::path old = dir_ / name;
      if (fs::is_symlink(old)) {
        if (fs::exists(old)) fs::create_symlink(fs::canonical(old), stage_ / "old" / name);
      } else if (fs::is_regular_file(old)) {
        fs::create_hard_link(old, stage_ / "old" / name);
      }
    }
    fs::create_directory_symlink("old", stage_ / "current");
  } catch (const fs::filesystem_error&) {
    return false;
  }
  sync_folder(stage_ / "old");
  sync_folder(stage_);
  return true;
}

/// Renaming does not replace a folder.
void StagedFolder::set_folder_aside(const std::string& name) const {
  if (fs::is_directory(fs::symlink_status(dir_ / name))) {
    fs::rename(dir_ / name, stage_ / "old" / name);
  }
}

void StagedFolder::put_link(const fs::path& path, const fs::path& target) const {
  fs::create_symlink(target, stage_ / "link");
  fs::rename(stage_ / "link", path);
}

}  // namespace tessera::detail
