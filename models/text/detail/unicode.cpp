#include "tessera/models/text/detail/unicode.h"

#include <array>
#include <optional>
#include <vector>

#include <utf8proc.h>

#include "tessera/base/detail/utf8.h"
#include "tessera/models/text/detail/unicode_tables.h"

namespace tessera::detail {
namespace {

using Code = utf8proc_int32_t;

/// No character below this one is a mark or combines with the one before it.
constexpr Code kFirstMark = 0x300;

bool unknown_to_nfc(Code code) { return find_range<Codes>(kUnknownToNfc, code) != nullptr; }

int combining_class(Code code) {
  const int found = utf8proc_get_property(code)->combining_class;
  return found == 0 || unknown_to_nfc(code) ? 0 : found;
}

std::vector<Code> decompose(std::string_view text) {
  std::vector<Code> codes;
  while (!text.empty()) {
    const Utf8Character next = first_character(text);
    text.remove_prefix(next.size);
    // A canonical decomposition has at most four parts.
    std::array<Code, 4> parts{static_cast<Code>(next.code)};
    const utf8proc_ssize_t count =
        unknown_to_nfc(parts[0]) ? 1
                                 : utf8proc_decompose_char(parts[0], parts.data(), parts.size(),
                                                           UTF8PROC_DECOMPOSE, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  return codes;
}

void sort_marks(std::vector<Code>& codes) {
  const auto is_mark = [](Code code) { return combining_class(code) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto begin = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(begin, codes.end(), is_mark);
    if (end - begin > 1) std::ranges::stable_sort(begin, end, {}, combining_class);
  }
}

std::optional<Code> composite_of(Code starter, Code next) {
  if (next < kFirstMark) return std::nullopt;
  std::array pair{starter, next};
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  if (utf8proc_normalize_utf32(pair.data(), pair.size(), options) != 1) return std::nullopt;
  // utf8proc 2.8 drops U+11A7 after a Hangul syllable, as if the two had combined.
  if (pair[0] == starter || unknown_to_nfc(pair[0])) return std::nullopt;
  return pair[0];
}

/// A character joins the last starter unless one between them has a class as high as its own.
std::vector<Code> compose(const std::vector<Code>& sorted) {
  std::vector<Code> codes;
  std::optional<size_t> starter;
  for (const Code code : sorted) {
    const int own = combining_class(code);
    if (starter && (*starter + 1 == codes.size() || combining_class(codes.back()) < own)) {
      if (const std::optional<Code> composite = composite_of(codes[*starter], code)) {
        codes[*starter] = *composite;
        continue;
      }
    }
    if (own == 0) starter = codes.size();
    codes.push_back(code);
  }
  return codes;
}

}  // namespace

std::span<const StandIn> stand_ins() { return kStandIns; }

bool is_number(char32_t code) {
  const StandIn* other = find_range(stand_ins(), code);
  const auto category = utf8proc_category(static_cast<Code>(other ? other->code : code));
  return category == UTF8PROC_CATEGORY_ND || category == UTF8PROC_CATEGORY_NL ||
         category == UTF8PROC_CATEGORY_NO || find_range<Codes>(kNewerNumbers, code) != nullptr;
}

// utf8proc_NFC would follow its own version of Unicode, and sorts marks in quadratic time.
std::string to_nfc(std::string text) {
  constexpr uint8_t kFirstMarkLead = 0xC0 | kFirstMark >> 6;
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < kFirstMarkLead; })) return text;
  std::vector<Code> codes = decompose(text);
  sort_marks(codes);
  text.clear();
  for (const Code code : compose(codes)) text += to_utf8(code);
  return text;
}

}  // namespace tessera::detail
