#include "examples/text/utf8.h"

#include <fmt/core.h>

namespace tessera::examples {

Utf8Character first_character(std::string_view bytes) {
  using enum Utf8Character::State;
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {whole, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {invalid, 1, 0};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {incomplete, i, 0};
    const auto next = static_cast<uint8_t>(bytes[i]);
    if (next < lowest || next > highest) return {invalid, i, 0};
    code = code << 6 | (next & 0x3F);
    lowest = 0x80;
    highest = 0xBF;
  }
  return {whole, size, code};
}

std::string to_utf8(char32_t code) {
  if (code < 0x80) return {static_cast<char>(code)};
  const size_t size = code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
  std::string bytes(size, '\0');
  for (size_t i = size - 1; i > 0; --i, code >>= 6) {
    bytes[i] = static_cast<char>(0x80 | (code & 0x3F));
  }
  bytes[0] = static_cast<char>(0xFF00 >> size | code);
  return bytes;
}

std::string utf8_fault(std::string_view text) {
  const bool is_utf16 = text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff");
  for (size_t at = 0; at < text.size();) {
    const Utf8Character next = first_character(text.substr(at));
    if (next.state != Utf8Character::State::whole) {
      return fmt::format("the text is not valid UTF-8 at byte {} (0x{:02X}){}", at,
                         static_cast<uint8_t>(text[at]), is_utf16 ? ", and looks like UTF-16" : "");
    }
    at += next.size;
  }
  return {};
}

}  // namespace tessera::examples
