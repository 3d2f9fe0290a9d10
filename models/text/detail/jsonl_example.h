#pragma once

#include "tessera/models/text/jsonl_batches.h"

namespace tessera::detail {

/// What one line says. It has either the texts or the ids.
struct JsonlExample {
  /// Throws what is wrong with the line.
  JsonlExample(const std::string& line, const models::JsonlOptions& options);

  uint64_t checksum() const;
  /// Gives it ids and labels, if it has texts.
  void tokenize(const models::JsonlOptions& options);

  std::string prompt;
  /// What has a loss.
  std::optional<std::string> completion;
  std::vector<int64_t> ids;
  /// For each of the ids, and not shifted.
  std::vector<int64_t> labels;
};

}  // namespace tessera::detail
