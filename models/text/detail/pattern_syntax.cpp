#include "tessera/models/text/detail/pattern_syntax.h"

#include <array>
#include <cctype>
#include <charconv>
#include <utility>
#include <vector>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"

namespace tessera::detail {
namespace {

/// It is a space to PCRE2 alone.
constexpr char32_t kMongolianVowelSeparator = 0x180E;

bool is_one_of(char letter, std::string_view letters) {
  return letters.find(letter) != letters.npos;
}

/// Whether both libraries ignore case alike in these alternatives. Oniguruma also folds one
/// character to several, as ß to ss.
bool folds_alike(std::string alternatives) {
  for (char& letter : alternatives) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
    if ((letter < 'a' || letter > 'z') && !is_one_of(letter, "'|[]")) return false;
  }
  return std::ranges::none_of(std::array{"ss", "st", "ff", "fi", "fl"}, [&](const char* pair) {
    return alternatives.find(pair) != std::string::npos;
  });
}

/// Notes what an expression asks of characters, and refuses forms that the two libraries read
/// differently. The expression is valid for PCRE2.
class Scanner {
 public:
  explicit Scanner(std::string_view expression) : expression_(expression), rest_(expression) {
    while (!rest_.empty()) scan_item();
  }

  bool tests_categories = false;
  bool tests_spaces = false;
  std::vector<Codes> literals;

  [[noreturn]] void refuse(std::string_view form) const {
    fail("the pattern {} uses {}, which is not implemented", expression_, form);
  }

 private:
  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view up_to(char last) const {
    return rest_.substr(0, std::min(rest_.find(last), rest_.size()) + 1);
  }

  void scan_item() {
    if (rest_[0] == '\\') return scan_escape();
    if (in_class_) {
      if (rest_.starts_with("&&")) refuse("&&");
      if (rest_[0] == '[') refuse("a class within a class");
    } else if (rest_.starts_with("(?")) {
      check_group();
    } else if (rest_[0] == '{') {
      const std::string_view count = up_to('}');
      if (count.starts_with("{,")) refuse(count);
      if (rest_.substr(count.size()).starts_with('+')) refuse(take(count.size() + 1));
    }
    if (rest_[0] == '[' || rest_[0] == ']') in_class_ = rest_[0] == '[';
    const Utf8Character next = first_character(rest_);
    take(next.size);
    if (in_class_ && next.code == '-' && !rest_.starts_with(']')) {
      in_range_ = true;
    } else {
      add_literal(next.code);
    }
  }

  void check_group() const {
    const std::string_view group = up_to(')');
    if (group.size() > 2 && is_one_of(group[2], ":=!<>")) return;
    if (!group.starts_with("(?i:") || !folds_alike(std::string(group, 4, group.size() - 5))) {
      refuse(group);
    }
  }

  void scan_escape() {
    const char letter = rest_.at(1);
    if (letter == 'p' || letter == 'P') {
      // General categories have names of one or two letters, and are all that stand-ins keep.
      const std::string_view form = take(rest_.substr(2).starts_with('{') ? up_to('}').size() : 3);
      std::string_view name = form.substr(3, form.size() - 4);
      if (name.starts_with('^')) name.remove_prefix(1);
      if (name.empty() || name.size() > 2 || !is_one_of(name[0], "LMNPSZC")) refuse(form);
      tests_categories = true;
    } else if (rest_.starts_with("\\x{")) {
      const std::string_view digits = take(up_to('}').size()).substr(3);
      uint32_t code = 0;
      std::from_chars(digits.data(), digits.data() + digits.size(), code, 16);
      add_literal(code);
    } else if (std::isalnum(static_cast<uint8_t>(letter)) != 0) {
      // Beyond ASCII, \xHH is a byte to Oniguruma and a character to PCRE2.
      const bool ascii = letter == 'x' && rest_.size() > 2 && is_one_of(rest_[2], "01234567");
      if (!ascii && !is_one_of(letter, "sSdDtnrfAzZ")) refuse(take(2));
      take(2);
      tests_spaces |= letter == 's' || letter == 'S';
      tests_categories |= letter == 'd' || letter == 'D';
      add_literal(0);
    } else {
      const Utf8Character next = first_character(rest_.substr(1));
      take(1 + next.size);
      add_literal(next.code);
    }
  }

  void add_literal(char32_t code) {
    if (std::exchange(in_range_, false)) {
      literals.back().last = std::max(literals.back().last, code);
    } else {
      literals.push_back({code, code});
    }
  }

  std::string_view expression_;
  std::string_view rest_;
  bool in_class_ = false;
  bool in_range_ = false;
};

}  // namespace

std::span<const StandIn> stand_ins_for(const std::string& expression) {
  const Scanner scanner(expression);
  std::span<const StandIn> needed = stand_ins();
  if (!scanner.tests_categories) {
    needed = {find_range(needed, kMongolianVowelSeparator), scanner.tests_spaces ? 1U : 0U};
  }
  // A literal must not tell a character from its stand-in.
  for (const auto& [first, last] : scanner.literals) {
    for (const StandIn& each : needed) {
      const bool alike = first <= each.code && each.code <= last
                             ? first <= each.first && each.last <= last
                             : each.last < first || last < each.first;
      if (alike) continue;
      scanner.refuse(fmt::format("classes together with the characters U+{:04X} to U+{:04X}",
                                 uint32_t{first}, uint32_t{last}));
    }
  }
  return needed;
}

}  // namespace tessera::detail
