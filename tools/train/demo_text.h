#pragma once

#include <string>

namespace tessera::tools {

/// About 200 KB of made-up stories, always the same. A small model learns their spelling within a
/// few hundred steps, and with more who has what.
std::string demo_text();

}  // namespace tessera::tools
