#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tessera::examples {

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
/// Empty for UTF-8, and otherwise a clause that says where the text stops being so.
std::string utf8_fault(std::string_view text);

}  // namespace tessera::examples
