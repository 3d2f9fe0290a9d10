#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::detail {

/// Tokens such as <|endoftext|>, which are found in the text as they are, before the model sees it.
class AddedTokens {
 public:
  struct Token {
    std::string content;
    uint32_t id;
    /// Whether it swallows the white space on that side.
    bool strip_left;
    bool strip_right;
  };
  /// An added token if it has an id, else the text between two.
  struct Piece {
    std::string_view text;
    std::optional<uint32_t> id;
  };

  void add(Token token);
  /// Takes the leftmost token first, and the longest of those. `text` is valid UTF-8.
  std::vector<Piece> split(std::string_view text) const;

 private:
  const Token* longest_prefix(std::string_view text) const;

  std::array<std::vector<Token>, 256> by_first_byte_;
};

}  // namespace tessera::detail
