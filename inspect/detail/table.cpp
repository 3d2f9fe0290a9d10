#include "tessera/inspect/detail/table.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"

namespace tessera::detail {

std::string draw_table(const std::vector<Row>& rows, size_t texts) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], count_characters(row[i]));
    }
  }
  std::string table;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string gap(widths[i] - count_characters(row[i]), ' ');
      table += i == 0 ? "" : "  ";
      table += printable_text(i < texts ? row[i] + gap : gap + row[i]);
    }
    table.erase(table.find_last_not_of(' ') + 1);
    table += '\n';
  }
  return table;
}

std::string with_unit(double value, std::string_view unit) {
  if (value == 0) return "-";
  constexpr std::array<std::string_view, 10> kPrefixes = {"n", "u", "m", "",  "k",
                                                          "M", "G", "T", "P", "E"};
  size_t prefix = 3;
  const size_t highest = unit == "s" ? prefix : kPrefixes.size() - 1;
  for (; value >= 999.5 && prefix < highest; ++prefix) value /= 1000;
  for (; value < 0.9995 && prefix > 0; --prefix) value *= 1000;
  const int decimals = (prefix == 3 && unit != "s") || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
  return text("{:.{}f} {}{}", value, decimals, kPrefixes[prefix], unit);
}

std::string count_or_dash(int64_t count) { return count == 0 ? "-" : std::to_string(count); }

std::string module_row(std::string_view path) {
  if (path.empty()) return "(no module)";
  std::string row;
  for (size_t begin = 0; begin <= path.size();) {
    const std::string_view part = path.substr(begin, path.find('.', begin) - begin);
    const bool is_number = !part.empty() && part.find_first_not_of("0123456789") == part.npos;
    row += text("{}{}", begin == 0 ? "" : ".", is_number ? "*" : part);
    begin += part.size() + 1;
  }
  return row;
}

std::string printable_text(std::string_view text) { return replace_control_characters(text); }

}  // namespace tessera::detail
