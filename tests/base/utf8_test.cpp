#include "tessera/base/detail/utf8.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace detail;

TEST_CASE("a character of each length is read back, and each start of it is incomplete") {
  using enum Utf8Character::State;
  for (const char32_t code : {0x0, 0x7F, 0x80, 0x7FF, 0x800, 0xD7FF, 0xFFFF, 0x10000, 0x10FFFF}) {
    const std::string bytes = to_utf8(code);
    const Utf8Character read = first_character(bytes + "z");
    CHECK((read.state == whole && read.size == bytes.size() && read.code == code));
    for (size_t size = 1; size < bytes.size(); ++size) {
      const Utf8Character start = first_character(bytes.substr(0, size));
      CHECK((start.state == incomplete && start.size == size));
    }
  }
}

TEST_CASE("invalid UTF-8 is replaced as Python does") {
  // A broken start, an overlong form, a surrogate, a code past the last, and a cut end.
  const std::string bytes = "é\xE2\x82z\xC0\xAFz\xED\xA0\x80z\xF4\x90z\xF0\x9F\x98";
  CHECK_FALSE(is_utf8(bytes));
  CHECK(replace_invalid_utf8(bytes) == "é�z��z���z��z�");
  CHECK(is_utf8(replace_invalid_utf8(bytes)));
  CHECK(count_characters(bytes) == 14);
}

TEST_CASE("both sets of control characters become spaces") {
  CHECK(replace_control_characters("a\x1b\x7f\xC2\x9B\né\xFF") == "a    é�");
  CHECK(replace_control_characters("a\t\n", U"\n") == "a \n");
}

}  // namespace
}  // namespace tessera::testing
