#pragma once

#include <string>
#include <vector>

namespace tessera::detail {

/// A line for each environment variable that is no setting, but nearly spelt like one. Others that
/// start with TESSERA_ may be the program's own, or CMake's.
std::vector<std::string> misspelt_settings();

}  // namespace tessera::detail
