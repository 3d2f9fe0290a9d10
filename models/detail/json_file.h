#pragma once

#include <string>

#include <nlohmann/json.hpp>

namespace tessera::detail {

/// The object in a JSON file of at most 100 MB and 64 levels. A byte-order mark is skipped.
nlohmann::json read_json_file(const std::string& path);

}  // namespace tessera::detail
