#include "tessera/models/detail/json_file.h"
#include "tessera/models/text/utf8_stream.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace models;

nlohmann::json read_json_text(const std::string& text) {
  const TemporaryFolder folder;
  write_file(folder / "config.json", text);
  return tessera::detail::read_json_file(folder / "config.json");
}

TEST_CASE("a stream holds back a character until it is whole") {
  Utf8Stream stream;
  CHECK(stream.push("a\xF0\x9F") == "a");
  CHECK(stream.push("\x98").empty());
  CHECK(stream.push("\x80\xC3") == "😀");
  CHECK(stream.finish() == "\uFFFD");
  CHECK(stream.finish().empty());
}

TEST_CASE("a stream replaces invalid bytes as Python does, however they are cut") {
  // A broken start, a stray continuation, an overlong form, a surrogate, and a code past the last.
  const std::string bytes = "\xE2\x82z\x80z\xC0\xAFz\xED\xA0\x80z\xF4\x90zé";
  for (size_t cut = 0; cut <= bytes.size(); ++cut) {
    Utf8Stream stream;
    std::string text = stream.push(bytes.substr(0, cut));
    text += stream.push(bytes.substr(cut));
    CHECK(text == "�z�z��z���z��zé");
  }
}

TEST_CASE("a JSON file may have a byte-order mark, CRLF and repeated keys") {
  CHECK(read_json_text("\uFEFF{\"a\": 1,\r\n\"a\": 2}\r\n").dump() == R"({"a":2})");
}

TEST_CASE("a bad JSON file is refused with its name") {
  const TemporaryFolder folder;
  CHECK_ERROR(tessera::detail::read_json_file(folder / "config.json"), "config.json",
              "No such file");
  CHECK_ERROR(tessera::detail::read_json_file(folder.path()), "not a regular file");
  CHECK_ERROR(read_json_text(""), "config.json", "cut off");
  CHECK_ERROR(read_json_text(R"({"a": "b)"), "config.json", "cut off");
  CHECK_ERROR(read_json_text(R"({"a": 1,})"), "config.json", "not valid JSON at byte 9");
  CHECK_ERROR(read_json_text("\xff\xfe{"), "config.json", "not UTF-8");
  CHECK_ERROR(read_json_text("[1]"), "config.json", "object", "[1]");
  CHECK_ERROR(read_json_text(std::string(65, '[')), "config.json", "64 levels");
}

TEST_CASE("a JSON file past the limit is refused unread") {
  const TemporaryFolder folder;
  write_file(folder / "big.json", "{}");
  std::filesystem::resize_file(folder / "big.json", 100'000'001);
  CHECK_ERROR(tessera::detail::read_json_file(folder / "big.json"), "big.json", "limit");
}

}  // namespace
}  // namespace tessera::testing
