#include "examples/text/utf8_stream.h"

#include <utility>

#include "examples/text/utf8.h"

namespace tessera::examples {

constexpr std::string_view kReplacement = "\uFFFD";

std::string Utf8Stream::push(std::string_view bytes) {
  held_ += bytes;
  std::string text;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const Utf8Character next = first_character(rest);
    if (next.state == Utf8Character::State::incomplete) break;
    text += next.state == Utf8Character::State::whole ? rest.substr(0, next.size) : kReplacement;
    rest.remove_prefix(next.size);
  }
  held_.erase(0, held_.size() - rest.size());
  return text;
}

std::string Utf8Stream::finish() {
  return std::string(std::exchange(held_, {}).empty() ? "" : kReplacement);
}

}  // namespace tessera::examples
