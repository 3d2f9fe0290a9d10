#include "tessera/models/text/detail/pattern.h"

#include <algorithm>
#include <span>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"

namespace tessera::detail {
namespace {

using detail::fail;

struct Codes {
  char32_t first;
  char32_t last;
};

// The letters and numbers that Unicode 15 and 16 added. PCRE2 before 10.43 knows only Unicode 14.
constexpr Codes kNewLetters[] = {
    {0x01C89, 0x01C8A}, {0x0A7CB, 0x0A7CD}, {0x0A7DA, 0x0A7DC}, {0x105C0, 0x105F3},
    {0x10D4A, 0x10D65}, {0x10D6F, 0x10D85}, {0x10EC2, 0x10EC4}, {0x1123F, 0x11240},
    {0x11380, 0x11389}, {0x1138B, 0x1138B}, {0x1138E, 0x1138E}, {0x11390, 0x113B5},
    {0x113B7, 0x113B7}, {0x113D1, 0x113D1}, {0x113D3, 0x113D3}, {0x11BC0, 0x11BE0},
    {0x11F02, 0x11F02}, {0x11F04, 0x11F10}, {0x11F12, 0x11F33}, {0x1342F, 0x1342F},
    {0x13441, 0x13446}, {0x13460, 0x143FA}, {0x16100, 0x1611D}, {0x16D40, 0x16D6C},
    {0x18CFF, 0x18CFF}, {0x1B132, 0x1B132}, {0x1B155, 0x1B155}, {0x1DF25, 0x1DF2A},
    {0x1E030, 0x1E06D}, {0x1E4D0, 0x1E4EB}, {0x1E5D0, 0x1E5ED}, {0x1E5F0, 0x1E5F0},
    {0x2B739, 0x2B739}, {0x2EBF0, 0x2EE5D}, {0x31350, 0x323AF}};
constexpr Codes kNewNumbers[] = {{0x10D40, 0x10D49}, {0x116D0, 0x116E3}, {0x11BF0, 0x11BF9},
                                 {0x11F50, 0x11F59}, {0x16130, 0x16139}, {0x16D70, 0x16D79},
                                 {0x1CCF0, 0x1CCF9}, {0x1D2C0, 0x1D2D3}, {0x1E4F0, 0x1E4F9},
                                 {0x1E5F1, 0x1E5FA}};

bool contains(std::span<const Codes> ascending, char32_t code) {
  const auto found = std::ranges::lower_bound(ascending, code, {}, &Codes::last);
  return found != ascending.end() && found->first <= code;
}

/// A character of the same length, which PCRE2 puts in the class where Oniguruma has `code`.
char32_t stand_in(char32_t code) {
  if (code == 0x180E) return 0x200B;  // The Mongolian vowel separator is no longer a space.
  if (contains(kNewLetters, code)) return code < 0x10000 ? 0x0905 : 0x10000;
  return contains(kNewNumbers, code) ? 0x104A0 : code;
}

std::string with_stand_ins(std::string_view text) {
  std::string changed(text);
  for (size_t at = 0; at < text.size();) {
    const detail::Utf8Character next = detail::first_character(text.substr(at));
    const char32_t code = stand_in(next.code);
    if (code != next.code) changed.replace(at, next.size, detail::to_utf8(code));
    at += next.size;
  }
  return changed;
}

/// Whether `expression` has a form that both libraries accept, with different meanings.
bool is_ambiguous(std::string_view expression) {
  bool in_class = false;
  for (size_t at = 0; at < expression.size(); ++at) {
    const std::string_view rest = expression.substr(at);
    const bool repeats_count =
        rest.substr(1).starts_with("}+") && (rest[0] == ',' || (rest[0] >= '0' && rest[0] <= '9'));
    if (rest.starts_with("\\h") || rest.starts_with("\\H") || rest.starts_with("(?m") ||
        (in_class ? rest.starts_with("&&") || rest[0] == '[' : repeats_count)) {
      return true;
    }
    if (rest[0] == '[' || rest[0] == ']') in_class = rest[0] == '[';
    if (rest[0] == '\\') ++at;
  }
  return false;
}

std::string message_of(int error) {
  PCRE2_UCHAR message[256];
  pcre2_get_error_message(error, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

}  // namespace

Pattern::Pattern(const std::string& expression) {
  if (is_ambiguous(expression)) {
    fail("the pattern {} uses syntax of Oniguruma's that is not implemented", expression);
  }
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                            &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("the pattern {} fails at byte {}: {}", expression, offset, message_of(error));
  // Where this fails, matching falls back on the interpreter.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

std::vector<std::string_view> Pattern::split(std::string_view text, bool keep_between) const {
  const std::string subject = with_stand_ins(text);
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!match) throw std::bad_alloc();
  const PCRE2_SIZE* found = pcre2_get_ovector_pointer(match.get());
  std::vector<std::string_view> pieces;
  const auto keep = [&](size_t begin, size_t end) {
    if (begin < end) pieces.push_back(text.substr(begin, end - begin));
  };
  size_t done = 0;
  for (size_t from = 0; from < text.size();) {
    // The check for valid UTF-8 would scan the rest of the text for every match.
    const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(subject.data()),
                                   subject.size(), from, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) fail("encode: the tokenizer's pattern fails: {}", message_of(result));
    if (keep_between) keep(done, found[0]);
    keep(found[0], found[1]);
    from = done = found[1];
    if (found[0] == found[1] && from < text.size())
      from += detail::first_character(text.substr(from)).size;
  }
  if (keep_between) keep(done, text.size());
  return pieces;
}

}  // namespace tessera::detail
