#pragma once

#include <vector>

#include "examples/models/language_model.h"

namespace tessera::examples {

struct Sampling {
  /// Zero takes the likeliest token.
  double temperature = 0;
  /// Only so many of the likeliest are drawn from; zero for all.
  int64_t top_k = 0;
  /// Of those, only the fewest whose probabilities add up to this.
  double top_p = 1;
};

/// Continues one text, a token at a time.
class Decoder {
 public:
  Decoder(const LanguageModel& model, DeviceMesh mesh) : model_(model), mesh_(std::move(mesh)) {}

  /// Reads more tokens. Returns the logits after the last of them, or after each: [rows,
  /// vocabulary].
  DTensor feed(const std::vector<int64_t>& tokens, bool all_rows = false);

  /// The token after the last row.
  static int64_t choose(const DTensor& logits, const Sampling& sampling = {});

 private:
  const LanguageModel& model_;
  DeviceMesh mesh_;
  KvCache cache_;
};

}  // namespace tessera::examples
