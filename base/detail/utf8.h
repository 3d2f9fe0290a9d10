#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tessera::detail {

struct Utf8Character {
  enum class State : uint8_t { whole, incomplete, invalid };

  State state;
  /// In bytes. If it is not whole, the longest start of a character, and at least 1.
  size_t size;
  char32_t code;
};

/// The character with which `bytes`, which are not empty, start.
Utf8Character first_character(std::string_view bytes);
std::string to_utf8(char32_t code);

bool is_utf8(std::string_view text);
/// Empty for UTF-8, and otherwise a clause that says where the text stops being so.
std::string utf8_fault(std::string_view text);

/// `bytes` with U+FFFD in place of each sequence that is not UTF-8.
std::string replace_invalid_utf8(std::string_view bytes);
/// The same, and with a space for each control character but those `kept`, since they would steer a
/// terminal.
std::string replace_control_characters(std::string_view bytes, std::u32string_view kept = {});
/// An invalid sequence counts as one character, like its replacement.
size_t count_characters(std::string_view text);

}  // namespace tessera::detail
