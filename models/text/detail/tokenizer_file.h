#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

namespace tessera::detail {

/// A tokenizer.json with its two long lists apart, since building them as JSON values would take
/// half the time of loading.
struct TokenizerFile {
  /// The entries of the model's `vocab` that have a valid id.
  std::vector<std::pair<std::string, uint32_t>> vocabulary;
  /// The entries of the model's `merges` that are pairs of tokens.
  std::vector<std::pair<std::string, std::string>> merges;
  /// Everything else, in its place.
  nlohmann::json rest;
};

/// It has the limits and the errors of read_json_file.
TokenizerFile read_tokenizer_file(const std::string& path);

}  // namespace tessera::detail
