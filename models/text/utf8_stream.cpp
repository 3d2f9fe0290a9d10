#include "tessera/models/text/utf8_stream.h"

#include <utility>

#include "tessera/base/detail/utf8.h"

namespace tessera::models {

std::string Utf8Stream::push(std::string_view bytes) {
  held_ += bytes;
  const std::string_view held = held_;
  size_t ready = 0;
  while (ready < held.size()) {
    const detail::Utf8Character next = detail::first_character(held.substr(ready));
    if (next.state == detail::Utf8Character::State::incomplete) break;
    ready += next.size;
  }
  std::string text = detail::replace_invalid_utf8(held.substr(0, ready));
  held_.erase(0, ready);
  return text;
}

std::string Utf8Stream::finish() { return detail::replace_invalid_utf8(std::exchange(held_, {})); }

}  // namespace tessera::models
