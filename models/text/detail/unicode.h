#pragma once

#include <algorithm>
#include <span>
#include <string>

// Characters as Hugging Face's `tokenizers` sees them, which is by three versions of Unicode: its
// patterns follow 16, its test for digits 17, and its NFC 9. Tables of the differences make PCRE2
// and utf8proc agree with it, whichever version from 14 to 18 they know.
namespace tessera::detail {

struct Codes {
  char32_t first;
  char32_t last;
};

/// Characters whose general category depends on the version, and one of the same length in UTF-8
/// that has, in every version, the category which `tokenizers` gives them.
struct StandIn {
  char32_t first;
  char32_t last;
  char32_t code;
};

/// In ascending order.
std::span<const StandIn> stand_ins();

/// The range that holds `code`, or null.
template <class Range>
const Range* find_range(std::span<const Range> ascending, char32_t code) {
  if (ascending.empty() || code < ascending.front().first) return nullptr;
  const auto found = std::ranges::lower_bound(ascending, code, {}, &Range::last);
  return found != ascending.end() && found->first <= code ? &*found : nullptr;
}

/// Whether the pre-tokenizer Digits takes it for one.
bool is_number(char32_t code);

/// Valid UTF-8 in normalization form C.
std::string to_nfc(std::string text);

}  // namespace tessera::detail
