#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tessera::detail {

using Row = std::vector<std::string>;

/// The first `texts` columns are flush left, and the others flush right.
std::string draw_table(const std::vector<Row>& rows, size_t texts = 1);

/// Three digits and a decimal prefix, such as "1.25 GB" or "40.0 us". Zero is "-".
std::string with_unit(double value, std::string_view unit);
std::string count_or_dash(int64_t count);

/// The row that a module shares with its like: "layers.3.mlp" is "layers.*.mlp".
std::string module_row(std::string_view path);

/// As UTF-8, and with nothing that would steer a terminal.
std::string printable_text(std::string_view text);

}  // namespace tessera::detail
