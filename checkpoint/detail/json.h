#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

namespace tessera::detail {

/// The safetensors format sets this limit for headers, and it suits every other JSON file.
constexpr int64_t kMostJsonBytes = 100'000'000;
constexpr int kMostJsonDepth = 64;

enum class RepeatedKeys { refuse, keep_last };

/// Parses an object within the limit on depth. An error reads "`path`: `what` is ...".
nlohmann::json parse_json_object(std::string_view json, const std::string& path,
                                 std::string_view what, RepeatedKeys repeated);
/// The same for a whole file, which may start with a byte-order mark.
nlohmann::json read_json_object(const std::string& path, RepeatedKeys repeated);

/// `value` as JSON, shortened to suit a message.
std::string excerpt(const nlohmann::json& value);

}  // namespace tessera::detail
