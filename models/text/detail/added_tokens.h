#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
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

  /// It replaces a token with the same content.
  void add(Token token);
  /// Takes the leftmost token first, and the longest of those. `text` is valid UTF-8.
  std::vector<Piece> split(std::string_view text) const;

 private:
  const Token* longest_prefix(std::string_view text) const;

  /// A trie of the contents, whose root is node 0. A child is found by `node << 8 | byte`.
  std::unordered_map<size_t, size_t> children_;
  /// By the node at which they end.
  std::unordered_map<size_t, Token> tokens_;
  /// Most bytes start no token, and this spares them a look-up.
  std::bitset<256> first_bytes_;
};

}  // namespace tessera::detail
