// Placements as text.

#include "tessera/placements/placement.h"

#include <cctype>
#include <charconv>
#include <ostream>

#include "tessera/base/detail/format.h"

namespace tessera {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text), rest_(text) {}

  Placement placement() {
    const std::string_view name = word();
    if (name == "R" || name == "Replicate") {
      if (accept('(')) expect(')');
      return Replicate();
    }
    if (name == "P" || name == "Partial") {
      if (!accept('(') || accept(')')) return Partial();
      const Partial partial(parse_reduce_op(word()));
      expect(')');
      return partial;
    }
    if (name == "S") return Shard(number<int>());
    if (name == "Z") return Shard(number<int>(), Split::zigzag());
    if (name != "Shard") refuse("Shard, Replicate or Partial");
    expect('(');
    Shard shard(number<int>());
    while (accept(',')) option(shard);
    expect(')');
    return shard;
  }

  Placements placements() {
    const char closer = accept('(') ? ')' : accept('[') ? ']' : '\0';
    Placements all;
    if (closer != '\0' && accept(closer)) return all;
    do {
      all.push_back(placement());
    } while (accept(','));
    if (closer != '\0') expect(closer);
    return all;
  }

  void finish() {
    skip_space();
    if (!rest_.empty()) refuse("the end");
  }

 private:
  void option(Shard& shard) {
    const std::string_view key = word();
    if (key == "chunks" || key == "zigzag") {
      shard.split = key == "zigzag" ? Split::zigzag() : Split::chunks();
      return;
    }
    expect('=');
    if (key == "order") {
      shard.order = number<int>();
    } else if (key == "outer" || key == "inner") {
      (key == "outer" ? shard.outer : shard.inner) = number<int64_t>();
    } else if (key == "units") {
      shard.split = Split::units(number<int64_t>());
    } else if (key == "sizes") {
      shard.split = Split::sizes(list(&Parser::number<int64_t>));
    } else if (key == "runs") {
      shard.split = Split::runs(list(&Parser::runs));
    } else if (key == "segments") {
      const std::vector<int64_t> sizes = list(&Parser::number<int64_t>);
      shard.split = accept('/') ? Split::segments(sizes, list(&Parser::number<int64_t>))
                                : Split::segments(sizes);
    } else {
      refuse("sizes, zigzag, runs, units, segments, order, outer or inner");
    }
  }

  template <class T>
  std::vector<T> list(T (Parser::*item)()) {
    expect('[');
    std::vector<T> items;
    if (accept(']')) return items;
    do {
      items.push_back((this->*item)());
    } while (accept(','));
    expect(']');
    return items;
  }

  Runs runs() {
    Runs all;
    if (accept('-')) return all;
    do {
      const auto begin = number<int64_t>();
      expect(':');
      all.append({begin, number<int64_t>()});
    } while (accept('+'));
    return all;
  }

  template <class T>
  T number() {
    skip_space();
    T value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc()) refuse("a whole number");
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  std::string_view word() {
    skip_space();
    size_t length = 0;
    while (length < rest_.size() && std::isalpha(static_cast<unsigned char>(rest_[length]))) {
      ++length;
    }
    return std::exchange(rest_, rest_.substr(length)).substr(0, length);
  }

  bool accept(char wanted) {
    skip_space();
    if (!rest_.starts_with(wanted)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  void expect(char wanted) {
    if (!accept(wanted)) refuse(detail::text("'{}'", wanted));
  }

  void skip_space() {
    while (!rest_.empty() && std::isspace(static_cast<unsigned char>(rest_[0]))) {
      rest_.remove_prefix(1);
    }
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    detail::fail("parse_placement: expected {} near character {} of \"{}\"", expected,
                 text_.size() - rest_.size() + 1, text_);
  }

  std::string_view text_;
  std::string_view rest_;
};

}  // namespace

std::string to_string(const Placement& placement) {
  using detail::text;
  if (const Partial* partial = placement.partial()) return text("Partial({})", partial->op);
  const Shard* shard = placement.shard();
  if (shard == nullptr) return "Replicate";
  std::string line = text("Shard({}", shard->dim);
  if (shard->split.kind() != Split::Kind::chunks) line += text(", {}", shard->split);
  if (shard->order != 0) line += text(", order={}", shard->order);
  if (shard->outer != 1) line += text(", outer={}", shard->outer);
  if (shard->inner != 1) line += text(", inner={}", shard->inner);
  return line + ")";
}

std::string to_string(const Placements& placements) {
  return detail::text("({})", detail::join(placements));
}

std::ostream& operator<<(std::ostream& out, const Placement& placement) {
  return out << to_string(placement);
}

Placement parse_placement(std::string_view text) {
  Parser parser(text);
  Placement placement = parser.placement();
  parser.finish();
  return placement;
}

Placements parse_placements(std::string_view text) {
  Parser parser(text);
  Placements placements = parser.placements();
  parser.finish();
  return placements;
}

}  // namespace tessera
