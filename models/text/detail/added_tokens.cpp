#include "tessera/models/text/detail/added_tokens.h"

#include <algorithm>

#include "tessera/base/detail/utf8.h"

namespace tessera::detail {
namespace {

/// Unicode's property White_Space.
bool is_space(char32_t code) {
  constexpr std::u32string_view kOthers = U" \u0085\u00A0\u1680\u2028\u2029\u202F\u205F\u3000";
  return (code >= '\t' && code <= '\r') || (code >= 0x2000 && code <= 0x200A) ||
         kOthers.find(code) != std::u32string_view::npos;
}

size_t skip_spaces(std::string_view text, size_t at) {
  while (at < text.size()) {
    const detail::Utf8Character next = detail::first_character(text.substr(at));
    if (!is_space(next.code)) break;
    at += next.size;
  }
  return at;
}

std::string_view without_final_spaces(std::string_view text) {
  size_t end = 0;
  for (size_t at = skip_spaces(text, 0); at < text.size(); at = skip_spaces(text, end)) {
    end = at + detail::first_character(text.substr(at)).size;
  }
  return text.substr(0, end);
}

}  // namespace

void AddedTokens::add(Token token) {
  if (token.content.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(token.content[0]));
  size_t node = 0;
  for (const uint8_t byte : token.content) {
    node = children_.try_emplace(node << 8 | byte, children_.size() + 1).first->second;
  }
  tokens_[node] = std::move(token);
}

const AddedTokens::Token* AddedTokens::longest_prefix(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return nullptr;
  const Token* longest = nullptr;
  size_t node = 0;
  for (const uint8_t byte : text) {
    const auto child = children_.find(node << 8 | byte);
    if (child == children_.end()) break;
    node = child->second;
    if (const auto found = tokens_.find(node); found != tokens_.end()) longest = &found->second;
  }
  return longest;
}

std::vector<AddedTokens::Piece> AddedTokens::split(std::string_view text) const {
  std::vector<Piece> pieces;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const Token* token = longest_prefix(text.substr(at));
    if (token == nullptr) {
      ++at;
      continue;
    }
    // As in Hugging Face's library, the search goes on within spaces that a token has swallowed.
    std::string_view before = text.substr(done, at - std::min(at, done));
    if (token->strip_left) before = without_final_spaces(before);
    if (!before.empty()) pieces.push_back({before, std::nullopt});
    pieces.push_back({token->content, token->id});
    at += token->content.size();
    done = token->strip_right ? skip_spaces(text, std::max(at, done)) : at;
  }
  if (done < text.size()) pieces.push_back({text.substr(done), std::nullopt});
  return pieces;
}

}  // namespace tessera::detail
