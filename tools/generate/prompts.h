#pragma once

#include <string>
#include <vector>

#include "tessera/models/generation.h"
#include "tessera/models/text/tokenizer.h"

namespace tessera::tools {

struct Prompt {
  /// Where it came from, for messages: a flag, or a file and a line.
  std::string source;
  std::string text;
};

/// A prompt for each line that is not blank. In a file named *.jsonl, and on the standard input
/// ("-") if that starts with a brace, a line is an object with the key "prompt".
std::vector<Prompt> read_prompts(const std::string& path);

/// Without a tokenizer, the text is ids with spaces between them.
models::Tokens encode_prompt(const Prompt& prompt, const models::Tokenizer* tokenizer,
                             const models::DecoderConfig& config);

/// {"prompt": ..., "completion": ...}
std::string json_line(const std::string& prompt, const std::string& completion);

}  // namespace tessera::tools
