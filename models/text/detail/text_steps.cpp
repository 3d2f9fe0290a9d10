#include "tessera/models/text/detail/text_steps.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/models/text/detail/fields.h"
#include "tessera/models/text/detail/pattern.h"
#include "tessera/models/text/detail/unicode.h"

namespace tessera::detail {
namespace {

using Json = nlohmann::json;
using Words = std::vector<std::string>;

constexpr const char* kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// How byte-level vocabularies spell each byte: as itself if it is visible, else from U+0100 on.
constexpr std::array<char32_t, 256> kByteLetters = [] {
  std::array<char32_t, 256> letters{};
  char32_t spare = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    letters[byte] = visible ? byte : spare++;
  }
  return letters;
}();

std::string unspell_bytes(std::string letters) {
  std::string bytes;
  for (std::string_view rest = letters; !rest.empty();) {
    const detail::Utf8Character next = detail::first_character(rest);
    const auto found = std::ranges::find(kByteLetters, next.code);
    if (found == kByteLetters.end()) return letters;
    bytes += static_cast<char>(found - kByteLetters.begin());
    rest.remove_prefix(next.size);
  }
  return bytes;
}

/// "<0x0A>" is a line feed.
std::string unspell_fallback(std::string token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return token;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return token;
  return {static_cast<char>(byte)};
}

Rewrite replace(const std::string& old, const std::string& with) {
  if (old.empty()) detail::fail("a step replaces the empty string");
  return [=](std::string text) {
    std::string changed;
    size_t done = 0;
    for (size_t at = 0; (at = text.find(old, done)) != std::string::npos; done = at + old.size()) {
      changed.append(text, done, at - done).append(with);
    }
    return changed.append(text, done);
  };
}

bool replaces_string(const Json& step) {
  return step.at("type") == "Replace" && step.at("pattern").contains("String");
}

Rewrite chain(std::vector<Rewrite> steps) {
  return [steps = std::move(steps)](std::string text) {
    for (const Rewrite& step : steps) text = step(std::move(text));
    return text;
  };
}

PreTokenizer split_by(const std::string& expression, bool keep_between = true) {
  return [pattern = Pattern(expression), keep_between](std::string piece, bool) {
    const std::vector<std::string_view> words = pattern.split(piece, keep_between);
    return Words(words.begin(), words.end());
  };
}

PreTokenizer split_after(const std::string& delimiter) {
  if (delimiter.empty()) detail::fail("a step splits at the empty string");
  return [=](std::string piece, bool) {
    Words words;
    for (size_t done = 0; done < piece.size(); done += words.back().size()) {
      const size_t found = std::min(piece.find(delimiter, done), piece.size());
      words.push_back(piece.substr(done, found + delimiter.size() - done));
    }
    return words;
  };
}

PreTokenizer split_step(const Json& step) {
  if (step.at("pattern").contains("String") && step.at("behavior") == "MergedWithPrevious" &&
      !field_or(step, "invert", false)) {
    return split_after(step["pattern"]["String"]);
  }
  const bool isolated = step.at("behavior") == "Isolated";
  const bool only_matches = step["behavior"] == "Removed" && field_or(step, "invert", false);
  if (!step.at("pattern").contains("Regex") || !(isolated || only_matches)) {
    refuse("pre-tokenizer", step);
  }
  return split_by(step["pattern"]["Regex"], isolated);
}

PreTokenizer byte_level(const Json& step) {
  const bool prefix = field_or(step, "add_prefix_space", true);
  const PreTokenizer cut = field_or(step, "use_regex", true) ? split_by(kGpt2Words) : nullptr;
  return [=](std::string piece, bool first) {
    if (prefix && !piece.starts_with(' ')) piece.insert(0, " ");
    Words words = cut ? cut(piece, first) : Words{piece};
    for (std::string& word : words) word = spell_bytes(word);
    return words;
  };
}

PreTokenizer metaspace(const Json& step) {
  const std::string mark = step.at("replacement");
  const Rewrite mark_spaces = replace(" ", mark);
  const std::string scheme = field_or(step, "add_prefix_space", true)
                                 ? field_or<std::string>(step, "prepend_scheme", "always")
                                 : "never";
  if (scheme != "always" && scheme != "first" && scheme != "never") refuse("pre-tokenizer", step);
  const auto code = static_cast<uint32_t>(detail::first_character(mark).code);
  const PreTokenizer cut = field_or(step, "split", true)
                               ? split_by(fmt::format("\\x{{{0:X}}}[^\\x{{{0:X}}}]*", code))
                               : nullptr;
  return [=](std::string piece, bool first) {
    piece = mark_spaces(piece);
    const bool prefix = scheme == "always" || (scheme == "first" && first);
    if (prefix && !piece.starts_with(mark)) piece.insert(0, mark);
    return cut ? cut(piece, first) : Words{piece};
  };
}

PreTokenizer digits(const Json& step) {
  return [alone = field_or(step, "individual_digits", false)](std::string piece, bool) {
    Words words;
    bool after_digit = false;
    for (std::string_view rest = piece; !rest.empty();) {
      const Utf8Character next = first_character(rest);
      const bool digit = is_number(next.code);
      if (words.empty() || digit != after_digit || (digit && alone)) words.emplace_back();
      words.back() += rest.substr(0, next.size);
      rest.remove_prefix(next.size);
      after_digit = digit;
    }
    return words;
  };
}

PreTokenizer pre_tokenizer_step(const Json& step) {
  const Json& type = step.at("type");
  if (type == "ByteLevel") return byte_level(step);
  if (type == "Split") return split_step(step);
  if (type == "Metaspace") return metaspace(step);
  if (type == "Digits") return digits(step);
  refuse("pre-tokenizer", step);
}

}  // namespace

std::string spell_bytes(std::string_view bytes) {
  std::string letters;
  for (const char byte : bytes)
    letters += detail::to_utf8(kByteLetters[static_cast<uint8_t>(byte)]);
  return letters;
}

Rewrite read_normalizer(const Json& part) {
  std::vector<Rewrite> steps;
  for (const Json* step : steps_of(part, "normalizers")) {
    if (replaces_string(*step)) {
      steps.push_back(replace(step->at("pattern")["String"], step->at("content")));
    } else if (step->at("type") == "NFC") {
      steps.emplace_back(to_nfc);
    } else if (step->at("type") == "Prepend") {
      steps.emplace_back([start = step->at("prepend").get<std::string>()](std::string text) {
        return text.empty() ? text : start + text;
      });
    } else {
      refuse("normalizer", *step);
    }
  }
  return chain(std::move(steps));
}

PreTokenizer read_pre_tokenizer(const Json& part) {
  std::vector<PreTokenizer> steps;
  for (const Json* step : steps_of(part, "pretokenizers")) {
    steps.push_back(pre_tokenizer_step(*step));
  }
  return [steps = std::move(steps)](std::string piece, bool first) {
    Words words{std::move(piece)};
    for (const PreTokenizer& step : steps) {
      const Words pieces = std::exchange(words, {});
      for (size_t i = 0; i < pieces.size(); ++i) {
        std::ranges::move(step(pieces[i], first && i == 0), std::back_inserter(words));
      }
    }
    return words;
  };
}

Rewrite read_decoder(const Json& part) {
  if (part.is_null()) detail::fail("a tokenizer without a decoder is not implemented");
  std::vector<Rewrite> steps;
  bool fused = false;
  for (const Json* step : steps_of(part, "decoders")) {
    const Json& type = step->at("type");
    if (type == "ByteLevel") {
      steps.emplace_back(unspell_bytes);
    } else if (type == "ByteFallback") {
      steps.emplace_back(unspell_fallback);
    } else if (type == "Metaspace") {
      steps.push_back(replace(step->at("replacement"), " "));
    } else if (replaces_string(*step)) {
      steps.push_back(replace(step->at("pattern")["String"], step->at("content")));
    } else if (type == "Fuse") {
      fused = true;
    } else if (type != "Strip" || !fused) {
      // After Fuse, Strip trims only the ends of a whole text, which is no matter for one token.
      refuse("decoder", *step);
    }
  }
  return chain(std::move(steps));
}

}  // namespace tessera::detail
