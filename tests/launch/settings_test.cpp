#include <cstdlib>

#include "tessera/launch/detail/misspelt_settings.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera {
namespace {

std::vector<std::string> warnings_with(const std::string& name) {
  if (std::getenv(name.c_str()) != nullptr) return detail::misspelt_settings();
  setenv(name.c_str(), "1", 0);
  std::vector<std::string> lines = detail::misspelt_settings();
  unsetenv(name.c_str());
  return lines;
}

TEST_CASE("a misspelt setting is named with the right spelling, and other variables pass") {
  for (const std::string name :
       {"TESSERA_TIMOUT", "TESSERA_TIME_OUT", "tessera_timeout", "TESERA_TIMEOUT"}) {
    CHECK_EQ(warnings_with(name),
             std::vector{name + " is no setting, and is ignored; did you mean TESSERA_TIMEOUT?"});
  }
  for (const char* name : {"TESSERA_DIR", "TESSERA_ROOT", "TESSERA_TEST_EFFORT", "TIMEOUT"}) {
    CHECK(warnings_with(name).empty());
  }
}

TEST_CASE("every setting in the manual is known") {
  const std::string page = testing::read_file(testing::source_path("docs/ranks.md"));
  int count = 0;
  for (size_t at = page.find("`TESSERA_", page.find("## Settings")); at != std::string::npos;
       at = page.find("`TESSERA_", at + 1), ++count) {
    const std::string name = page.substr(at + 1, page.find('`', at + 1) - at - 1);
    CAPTURE(name);
    CHECK(warnings_with(name).empty());
    CHECK(warnings_with(name + "X").at(0).ends_with(name + "?"));
  }
  CHECK_GE(count, 15);
}

}  // namespace
}  // namespace tessera
