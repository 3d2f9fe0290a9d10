#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::models {

struct EncodeOptions {
  /// Whether a text that begins with the start token, as one from a chat template does, gets
  /// another. The `tokenizers` package gives it one.
  bool repeats_start_token = true;
};

/// A BPE tokenizer in Hugging Face's format: on bytes, as in GPT-2 and Llama 3, or on characters
/// with bytes to fall back on, as in Llama 2. Any number of threads may use one at once.
class Tokenizer {
 public:
  /// Reads a tokenizer.json, and refuses by name any step of it that is not implemented. A
  /// tokenizer_config.json beside it may list more added tokens.
  static Tokenizer load(const std::string& path);

  /// The ids of UTF-8 text, with those that the file puts around every text, such as a start token.
  std::vector<int64_t> encode(std::string_view text, const EncodeOptions& options = {}) const;
  /// The bytes of a token within a text. They may end inside a character; see Utf8Stream. An id
  /// without a token, as from the padding of a model's vocabulary, has none.
  std::string decode(int64_t id) const;

 private:
  struct Parts;
  explicit Tokenizer(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

}  // namespace tessera::models
