#include <algorithm>
#include <charconv>
#include <ostream>

#include "tessera/collectives/detail/rank_list.h"
#include "tessera/mesh/detail/stage_mesh.h"
#include "tessera/mesh/device_mesh.h"

namespace tessera {
namespace {

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t") + 1 - first);
}

}  // namespace

std::string to_string(const DeviceMesh& mesh) {
  using detail::text;
  std::vector<std::string> parts;
  parts.reserve(mesh.ndim());
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    parts.push_back(text("{}={}", mesh.names()[dim], mesh.shape()[dim]));
  }
  std::string line = "mesh(" + detail::join(parts);
  if (mesh.size() != mesh.world().size() || !std::ranges::is_sorted(mesh.ranks())) {
    line += "; ranks " + detail::describe_ranks(mesh.ranks());
  }
  if (const detail::StageTag* tag = detail::stage_of(mesh); tag && !tag->is_shared()) {
    line += text("; stage {}", tag->stage());
  }
  if (mesh.device() != Device::cpu) line += text("; {}", mesh.device());
  return line + ")";
}

std::ostream& operator<<(std::ostream& out, const DeviceMesh& mesh) {
  return out << to_string(mesh);
}

std::vector<MeshDim> parse_mesh_dims(std::string_view text) {
  std::vector<MeshDim> dims;
  for (size_t start = 0; start <= text.size();) {
    const std::string_view part = text.substr(start, text.find(',', start) - start);
    start += part.size() + 1;
    const size_t equals = part.find('=');
    const std::string_view name = trimmed(part.substr(0, equals));
    const std::string_view digits =
        equals == std::string_view::npos ? "" : trimmed(part.substr(equals + 1));
    int64_t size = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), size);
    if (name.empty() || error != std::errc() || end != digits.end() || size == 0 || size < -1) {
      detail::fail(
          "mesh: \"{}\" in \"{}\" is not a name with a size of 1 or more; write it like dp=2,tp=3",
          part, text);
    }
    dims.emplace_back(std::string(name), size);
  }
  return dims;
}

}  // namespace tessera
