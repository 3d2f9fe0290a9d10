#include "tools/generate/prompts.h"

#include <charconv>
#include <cstring>
#include <fstream>
#include <iostream>
#include <sstream>

#include <nlohmann/json.hpp>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"

namespace tessera::tools {
namespace {

using detail::fail;

std::string prompt_in_json(const Prompt& line) {
  // Only the top level is kept, so deep nesting builds nothing.
  const auto is_shallow = [](int depth, auto /*event*/, nlohmann::json& /*value*/) {
    return depth <= 1;
  };
  const auto row = nlohmann::json::parse(line.text, is_shallow, false);
  if (!row.is_object() || !row.contains("prompt") || !row["prompt"].is_string()) {
    fail("{}: each line must be a JSON object with a text under \"prompt\"", line.source);
  }
  return row["prompt"];
}

models::Tokens parse_ids(const std::string& text) {
  models::Tokens ids;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    const auto [end, error] =
        std::from_chars(word.data(), word.data() + word.size(), ids.emplace_back());
    if (error != std::errc() || end != word.data() + word.size()) {
      fail("\"{}\" is not a token id; with --ids, give whole numbers with spaces between them",
           word);
    }
  }
  return ids;
}

}  // namespace

std::vector<Prompt> read_prompts(const std::string& path) {
  const std::string name = path == "-" ? "the standard input" : path;
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  std::istream& lines = path == "-" ? std::cin : file;
  std::vector<Prompt> prompts;
  int64_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    const std::string source = detail::text("{}, line {}", name, ++number);
    if (const std::string fault = detail::utf8_fault(line); !fault.empty()) {
      fail("{}: {}; convert it, with iconv say", source, fault);
    }
    if (line.starts_with("\xef\xbb\xbf")) line.erase(0, 3);
    if (line.ends_with('\r')) line.pop_back();
    if (line.find_first_not_of(" \t") != std::string::npos) prompts.push_back({source, line});
  }
  if (!lines.eof()) fail("{}: {}; give --prompts a readable file", name, std::strerror(errno));
  if (prompts.empty()) fail("{}: there is no prompt in it; write one on each line", name);
  const std::string& first = prompts[0].text;
  if ((first.starts_with('{') && (path == "-" || nlohmann::json::accept(first))) ||
      path.ends_with(".jsonl") || path.ends_with(".json")) {
    for (Prompt& prompt : prompts) prompt.text = prompt_in_json(prompt);
  }
  return prompts;
}

models::Tokens encode_prompt(const Prompt& prompt, const models::Tokenizer* tokenizer,
                             const models::DecoderConfig& config) try {
  const models::Tokens tokens = tokenizer != nullptr
                                    ? tokenizer->encode(prompt.text, {.repeats_start_token = false})
                                    : parse_ids(prompt.text);
  if (tokens.empty()) fail("it has no tokens; give some text to continue");
  if (std::ssize(tokens) > config.context) {
    fail("it has {} tokens, but the model's context holds {}; shorten it", tokens.size(),
         config.context);
  }
  for (const int64_t id : tokens) {
    if (id >= 0 && id < config.vocabulary) continue;
    fail("the token id {} is not in the model's vocabulary, 0 to {}", id, config.vocabulary - 1);
  }
  return tokens;
} catch (const Error& error) {
  throw Error(prompt.source + ": " + error.what());
}

std::string json_line(const std::string& prompt, const std::string& completion) {
  return detail::text("{{\"prompt\": {}, \"completion\": {}}}\n", nlohmann::json(prompt).dump(),
                      nlohmann::json(completion).dump());
}

}  // namespace tessera::tools
