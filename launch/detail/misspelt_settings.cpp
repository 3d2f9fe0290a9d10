#include "tessera/launch/detail/misspelt_settings.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include <unistd.h>

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

constexpr std::string_view kSettings[] = {
    "TESSERA_ALLOW_TF32",     "TESSERA_CHECK_FINITE",  "TESSERA_CHECK_NCCL",
    "TESSERA_CHECK_REPLICAS", "TESSERA_CUDA_CACHE",    "TESSERA_DRY_RANK",
    "TESSERA_DRY_RUN",        "TESSERA_FLIGHT_DIR",    "TESSERA_FUSED_ATTENTION",
    "TESSERA_HARDWARE",       "TESSERA_NCCL_SUMS",     "TESSERA_PIECE_BYTES",
    "TESSERA_RANKS",          "TESSERA_SHARED_MEMORY", "TESSERA_TIMEOUT",
    "TESSERA_USE_NCCL"};

/// The fewest characters to add, drop or change, whatever the case of `given`.
size_t edit_distance(std::string_view given, std::string_view wanted) {
  std::vector<size_t> row(wanted.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const unsigned char letter : given) {
    size_t diagonal = row[0]++;
    for (size_t i = 0; i < wanted.size(); ++i) {
      const size_t changed = diagonal + (std::toupper(letter) == wanted[i] ? 0 : 1);
      diagonal = std::exchange(row[i + 1], std::min({changed, row[i] + 1, row[i + 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string> misspelt_settings() {
  std::vector<std::string> lines;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "="));
    const auto distance = [name](std::string_view setting) { return edit_distance(name, setting); };
    const std::string_view nearest = std::ranges::min(kSettings, {}, distance);
    if (name != nearest && distance(nearest) <= 2) {
      lines.push_back(text("{} is no setting, and is ignored; did you mean {}?", name, nearest));
    }
  }
  return lines;
}

}  // namespace tessera::detail
