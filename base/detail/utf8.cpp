#include "tessera/base/detail/utf8.h"

#include <algorithm>
#include <array>

#include <fmt/core.h>
#include <utf8proc.h>

namespace tessera::detail {
namespace {

constexpr std::string_view kReplacementCharacter = "\uFFFD";
constexpr size_t kLongestCharacter = 4;
using CharacterBytes = std::array<utf8proc_uint8_t, kLongestCharacter>;

/// Whether more bytes could make a character of `start`. utf8proc only tells whole characters from
/// the rest. Every valid start can go on with the lowest or with the highest continuation byte.
bool can_be_completed(std::string_view start) {
  for (const utf8proc_uint8_t continuation : {0x80, 0xBF}) {
    CharacterBytes padded;
    padded.fill(continuation);
    std::ranges::copy(start, padded.begin());
    utf8proc_int32_t code = 0;
    if (utf8proc_iterate(padded.data(), std::ssize(padded), &code) > std::ssize(start)) return true;
  }
  return false;
}

/// The number of bytes before the first that is not part of a whole character.
size_t valid_length(std::string_view text) {
  size_t at = 0;
  while (at < text.size()) {
    const Utf8Character next = first_character(text.substr(at));
    if (next.state != Utf8Character::State::whole) break;
    at += next.size;
  }
  return at;
}

}  // namespace

Utf8Character first_character(std::string_view bytes) {
  using enum Utf8Character::State;
  utf8proc_int32_t code = 0;
  const utf8proc_ssize_t size = utf8proc_iterate(
      reinterpret_cast<const utf8proc_uint8_t*>(bytes.data()), std::ssize(bytes), &code);
  if (size > 0) return {whole, static_cast<size_t>(size), static_cast<char32_t>(code)};

  size_t start = std::min(bytes.size(), kLongestCharacter - 1);
  while (start > 0 && !can_be_completed(bytes.substr(0, start))) --start;
  return {start == bytes.size() ? incomplete : invalid, std::max<size_t>(start, 1), 0};
}

std::string to_utf8(char32_t code) {
  CharacterBytes bytes;
  const utf8proc_ssize_t size =
      utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  return {bytes.begin(), bytes.begin() + size};
}

bool is_utf8(std::string_view text) { return valid_length(text) == text.size(); }

std::string utf8_fault(std::string_view text) {
  const size_t at = valid_length(text);
  if (at == text.size()) return {};
  const bool is_utf16 = text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff");
  return fmt::format("the text is not valid UTF-8 at byte {} (0x{:02X}){}", at,
                     static_cast<uint8_t>(text[at]), is_utf16 ? ", and looks like UTF-16" : "");
}

std::string replace_invalid_utf8(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const Utf8Character next = first_character(bytes);
    const bool is_whole = next.state == Utf8Character::State::whole;
    text += is_whole ? bytes.substr(0, next.size) : kReplacementCharacter;
    bytes.remove_prefix(next.size);
  }
  return text;
}

std::string replace_control_characters(std::string_view bytes, std::u32string_view kept) {
  const std::string valid = replace_invalid_utf8(bytes);
  std::string text;
  for (std::string_view rest = valid; !rest.empty();) {
    const Utf8Character next = first_character(rest);
    const bool is_control =
        utf8proc_category(static_cast<utf8proc_int32_t>(next.code)) == UTF8PROC_CATEGORY_CC;
    text += is_control && kept.find(next.code) == kept.npos ? " " : rest.substr(0, next.size);
    rest.remove_prefix(next.size);
  }
  return text;
}

size_t count_characters(std::string_view text) {
  size_t count = 0;
  for (; !text.empty(); ++count) text.remove_prefix(first_character(text).size);
  return count;
}

}  // namespace tessera::detail
