#pragma once

#include <string>
#include <string_view>

namespace tessera::models {

/// Turns bytes that come in pieces, as tokens do, into valid UTF-8. What is invalid becomes U+FFFD.
class Utf8Stream {
 public:
  /// The text that is complete now. The start of a character is held back.
  std::string push(std::string_view bytes);
  /// What is left at the end. The stream can then start anew.
  std::string finish();

 private:
  std::string held_;
};

}  // namespace tessera::models
