#include "tessera/search/detail/name_ranges.h"

#include <algorithm>
#include <map>

#include <range/v3/range/conversion.hpp>
#include <range/v3/view/split.hpp>

#include "tessera/base/detail/format.h"
#include "tessera/base/runs.h"

namespace tessera::detail {
namespace {

std::vector<std::string> split_at(const std::string& whole, char separator) {
  // The view drops an empty last part, so it gets one more.
  const std::string ended = whole + separator;
  return ended | ranges::views::split(separator) | ranges::to<std::vector<std::string>>();
}

bool is_range_part(const std::string& part) {
  return part.size() > 2 && part.front() == '{' && part.back() == '}';
}

std::string range_part(std::vector<int64_t> numbers) {
  if (numbers.size() == 1) return std::to_string(numbers[0]);
  std::ranges::sort(numbers);
  Runs runs;
  for (const int64_t number : numbers) runs.append({number, number + 1});
  std::vector<std::string> pieces;
  for (const auto [begin, end] : runs)
    pieces.push_back(end == begin + 1 ? text("{}", begin) : text("{}-{}", begin, end - 1));
  return text("{{{}}}", join(pieces, ","));
}

/// Merges along the part at `position`.
NamedTexts merged_at(const NamedTexts& entries, size_t position) {
  NamedTexts merged;
  std::map<std::pair<std::vector<std::string>, std::string>, std::vector<int64_t>> groups;
  for (const auto& [name, value] : entries) {
    std::vector<std::string> parts = parts_of_name(name);
    if (position >= parts.size() || !is_number_part(parts[position])) {
      merged.emplace_back(name, value);
      continue;
    }
    const int64_t number = std::stoll(std::exchange(parts[position], ""));
    groups[{std::move(parts), value}].push_back(number);
  }
  for (const auto& [key, numbers] : groups) {
    std::vector<std::string> parts = key.first;
    parts[position] = range_part(numbers);
    merged.emplace_back(join(parts, "."), key.second);
  }
  return merged;
}

/// A range stands with its first number.
std::vector<std::pair<int64_t, std::string>> sort_key(const std::string& name) {
  std::vector<std::pair<int64_t, std::string>> key;
  for (const std::string& part : parts_of_name(name)) {
    const std::string first =
        is_range_part(part) ? part.substr(1, part.find_first_of(",-}") - 1) : part;
    key.emplace_back(is_number_part(first) ? std::stoll(first) : -1,
                     is_number_part(first) ? "" : part);
  }
  return key;
}

std::vector<std::string> numbers_in(const std::string& part, int64_t most) {
  std::vector<std::string> numbers;
  for (const std::string& piece : split_at(part.substr(1, part.size() - 2), ',')) {
    const std::vector<std::string> ends = split_at(piece, '-');
    if (ends.size() > 2 || !std::ranges::all_of(ends, is_number_part) ||
        std::stoll(ends.front()) > std::stoll(ends.back())) {
      fail("{} is no list of numbers; write it as {{0-3,7}}, without spaces", part);
    }
    const int64_t first = std::stoll(ends.front());
    const int64_t last = std::stoll(ends.back());
    if (last - first >= most - std::ssize(numbers))
      fail("with {}, the plan has more than {} names", part, kMostPlanNames);
    for (int64_t number = first; number <= last; ++number)
      numbers.push_back(std::to_string(number));
  }
  return numbers;
}

}  // namespace

std::vector<std::string> parts_of_name(const std::string& name) { return split_at(name, '.'); }

bool is_number_part(const std::string& part) {
  return !part.empty() && part.size() <= 15 && (part[0] != '0' || part.size() == 1) &&
         part.find_first_not_of("0123456789") == std::string::npos;
}

NamedTexts with_ranges(NamedTexts entries) {
  size_t longest = 0;
  for (const auto& [name, value] : entries)
    longest = std::max<size_t>(longest, std::ranges::count(name, '.') + 1);
  for (size_t position = longest; position-- > 0;) entries = merged_at(entries, position);
  std::ranges::stable_sort(entries, {}, [](const auto& entry) { return sort_key(entry.first); });
  return entries;
}

std::vector<std::string> without_ranges(const std::string& name, int64_t most) {
  std::vector<std::string> names = {""};
  std::string_view separator;
  for (const std::string& part : parts_of_name(name)) {
    const std::vector<std::string> choices =
        is_range_part(part) ? numbers_in(part, most / std::ssize(names)) : std::vector{part};
    std::vector<std::string> longer;
    for (const std::string& start : names) {
      for (const std::string& choice : choices)
        longer.push_back(text("{}{}{}", start, separator, choice));
    }
    names = std::move(longer);
    separator = ".";
  }
  return names;
}

}  // namespace tessera::detail
