#pragma once

#include <vector>

#include "examples/models/language_model.h"

namespace tessera::examples {

/// Continues one text, a token at a time.
class Decoder {
 public:
  Decoder(const LanguageModel& model, DeviceMesh mesh) : model_(model), mesh_(std::move(mesh)) {}

  /// Reads more tokens. Returns the logits after the last of them, or after each: [rows,
  /// vocabulary].
  DTensor feed(const std::vector<int64_t>& tokens, bool all_rows = false);

  /// The likeliest token after the last row, or above a temperature of zero one drawn by chance.
  static int64_t choose(const DTensor& logits, double temperature = 0);

 private:
  const LanguageModel& model_;
  DeviceMesh mesh_;
  KvCache cache_;
};

}  // namespace tessera::examples
