#include "tessera/models/text/detail/pattern.h"

#include <algorithm>
#include <span>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/models/text/detail/pattern_syntax.h"

namespace tessera::detail {
namespace {

std::string with_stand_ins(std::string_view text, std::span<const StandIn> stand_ins) {
  std::string changed(text);
  for (size_t at = 0; at < text.size() && !stand_ins.empty();) {
    const Utf8Character next = first_character(text.substr(at));
    if (const StandIn* other = find_range(stand_ins, next.code)) {
      changed.replace(at, next.size, to_utf8(other->code));
    }
    at += next.size;
  }
  return changed;
}

std::string message_of(int error) {
  PCRE2_UCHAR message[256];
  pcre2_get_error_message(error, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

}  // namespace

Pattern::Pattern(const std::string& expression) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                            &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("the pattern {} fails at byte {}: {}", expression, offset, message_of(error));
  stand_ins_ = stand_ins_for(expression);
  // Where this fails, matching falls back on the interpreter.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

std::vector<std::string_view> Pattern::split(std::string_view text, bool keep_between) const {
  const std::string subject = with_stand_ins(text, stand_ins_);
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> limits(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!match || !limits) throw std::bad_alloc();
  // One match may go back over a long run of spaces a few times, which PCRE2's fixed limit forbids.
  pcre2_set_match_limit(limits.get(), std::min<size_t>(10'000'000 + 16 * text.size(), UINT32_MAX));
  const PCRE2_SIZE* found = pcre2_get_ovector_pointer(match.get());
  std::vector<std::string_view> pieces;
  const auto keep = [&](size_t begin, size_t end) {
    if (begin < end) pieces.push_back(text.substr(begin, end - begin));
  };
  size_t done = 0;
  for (size_t from = 0; from < text.size();) {
    // The check for valid UTF-8 would scan the rest of the text for every match.
    const int result =
        pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(subject.data()), subject.size(), from,
                    PCRE2_NO_UTF_CHECK, match.get(), limits.get());
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) fail("encode: the tokenizer's pattern fails: {}", message_of(result));
    if (keep_between) keep(done, found[0]);
    keep(found[0], found[1]);
    from = done = found[1];
    if (found[0] == found[1] && from < text.size())
      from += detail::first_character(text.substr(from)).size;
  }
  if (keep_between) keep(done, text.size());
  return pieces;
}

}  // namespace tessera::detail
