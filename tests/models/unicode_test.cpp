#include "tessera/models/text/detail/unicode.h"

#include "tessera/models/text/detail/pattern.h"

#include "tests/support/testing.h"

// The expected values are those of Hugging Face's `tokenizers`.
namespace {

/// The matches, each followed by a bar.
std::string matches_of(const std::string& expression, std::string_view text) {
  std::string found;
  for (const auto match : tessera::detail::Pattern(expression).split(text, false)) {
    found.append(match).append("|");
  }
  return found;
}

}  // namespace

TEST_CASE("every class of a pattern follows Unicode 16") {
  CHECK(matches_of(R"( ?\p{S}+)", "a \U0001FA77") == " \U0001FA77|");
  CHECK(matches_of(R"(\p{Lu})", "\u1C89\u1C8A") == "\u1C89|");
  CHECK(matches_of(R"(\p{Ll})", "\u1C89\u1C8A\u0295") == "\u1C8A|\u0295|");
  CHECK(matches_of(R"(\p{Mn})", "\u0897\U0001171E") == "\u0897|");
  CHECK(matches_of(R"([^\P{P}])", "a\u1B4E") == "\u1B4E|");
  CHECK(matches_of(R"(\d)", "\U0001D2C0\U00010D40\U00011DE0") == "\U00010D40|");
  CHECK(matches_of(R"(\p{Cn})", "\U0001FA77\U0001FAEA") == "\U0001FAEA|");
  CHECK(matches_of(R"(\s)", "\u180E\u3000") == "\u3000|");
}

TEST_CASE("a pattern's literals see the characters themselves") {
  CHECK(matches_of("[\U0001FA70-\U0001FA77]", "\U0001FA77\U0001FBCA") == "\U0001FA77|");
  CHECK(matches_of(R"([一-龥]+|\p{S})", "日本a\U0001FA77") == "日本|\U0001FA77|");
  CHECK(matches_of("(?i:'s|'ll)", "'S'ſ'Ll'ß") == "'S|'ſ|'Ll|");
}

TEST_CASE("a form of pattern that PCRE2 would read otherwise is named") {
  CHECK_ERROR(matches_of(R"(a\w+)", ""), R"(uses \w,)");
  CHECK_ERROR(matches_of(R"(a\p{Han})", ""), R"(uses \p{Han},)");
  CHECK_ERROR(matches_of(R"(a\pL)", ""), R"(uses \pL,)");
  CHECK_ERROR(matches_of("a(?i:ss)", ""), "uses (?i:ss),");
  CHECK_ERROR(matches_of("a{,2}", ""), "uses {,2},");
  CHECK_ERROR(matches_of(R"(\p{L}|[\x{1FA70}-\x{1FA80}])", ""), "U+1FA70 to U+1FA80");
}

TEST_CASE("NFC composes, sorts marks, and keeps what is excluded apart") {
  using tessera::detail::to_nfc;
  CHECK(to_nfc("e\u0301\u212B") == "\u00E9\u00C5");
  CHECK(to_nfc("\u1E0B\u0323") == "\u1E0D\u0307");
  CHECK(to_nfc("a\u0305\u0301") == "a\u0305\u0301");
  CHECK(to_nfc("\u0958") == "\u0915\u093C");
  CHECK(to_nfc("\u1112\u1161\u11AB\uAC00\u11A7") == "\uD55C\uAC00\u11A7");
}

TEST_CASE("NFC knows no character that came after Unicode 9") {
  using tessera::detail::to_nfc;
  CHECK(to_nfc("a\u1DF9\u0301") == "a\u1DF9\u0301");
  CHECK(to_nfc("\U00011935\U00011930\U00011938") == "\U00011935\U00011930\U00011938");
}
