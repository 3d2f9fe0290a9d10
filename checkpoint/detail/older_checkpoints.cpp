#include "tessera/checkpoint/detail/older_checkpoints.h"

#include <algorithm>
#include <filesystem>

#include "tessera/base/detail/format.h"

namespace tessera::detail {

bool is_older_checkpoint(const std::string& folder) {
  std::error_code ignored;
  return !folder.empty() && std::filesystem::exists(older_index_path(folder), ignored);
}

std::vector<int64_t> older_saves(const std::string& dir) {
  std::vector<int64_t> saves = saves_in(dir);
  std::erase_if(
      saves, [&](int64_t save) { return !is_older_checkpoint(path_in(dir, data_folder(save))); });
  std::ranges::sort(saves, std::greater());
  return saves;
}

std::string advice_on_damage(const std::string& dir, int64_t save) {
  std::string keeper = dir;
  if (is_older_checkpoint(dir)) {
    std::error_code ignored;
    const std::filesystem::path own = std::filesystem::canonical(dir, ignored);
    keeper = own.parent_path();
    save = save_of(own.filename().string());
  }
  for (const int64_t older : older_saves(keeper)) {
    if (older >= save) continue;
    const std::string folder = path_in(keeper, data_folder(older));
    return text(
        "; the checkpoint before it is {}: load that, or if this one is lost for good, make it the "
        "newest by copying {} "
        "to {}",
        folder, older_index_path(folder), index_path(keeper));
  }
  return {};
}

}  // namespace tessera::detail
