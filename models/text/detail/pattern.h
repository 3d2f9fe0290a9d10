#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/models/text/detail/unicode.h"

struct pcre2_real_code_8;

namespace tessera::detail {

/// A regular expression of a tokenizer.json. Those are written for Oniguruma, and PCRE2 is made to
/// agree with it here.
class Pattern {
 public:
  explicit Pattern(const std::string& expression);

  /// The matches in valid UTF-8, and, if asked, the stretches between them. None is empty.
  std::vector<std::string_view> split(std::string_view text, bool keep_between = true) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  /// PCRE2 is shown these in place of the characters that it would class otherwise.
  std::span<const StandIn> stand_ins_;
};

}  // namespace tessera::detail
