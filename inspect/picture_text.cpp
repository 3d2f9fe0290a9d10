#include <cmath>

#include "tessera/base/detail/utf8.h"
#include "tessera/inspect/detail/sketch.h"
#include "tessera/inspect/detail/table.h"
#include "tessera/inspect/picture.h"

namespace tessera {
namespace {

using detail::count_characters;
using detail::Sketch;

constexpr size_t kMostBands = 12;
constexpr double kWidth = 48;
constexpr double kHeight = 8;

std::string repeated(std::string_view piece, size_t count) {
  std::string all;
  while (count-- > 0) all += piece;
  return all;
}

std::string centred(const std::string& label, size_t width) {
  const size_t room = width - count_characters(label);
  return repeated(" ", room / 2) + label + repeated(" ", room - room / 2);
}

class GridPrinter {
 public:
  explicit GridPrinter(const Sketch::Grid& grid) : grid_(grid) {
    const std::vector<Run>& columns = grid.columns.bands;
    const std::vector<double> lengths = grid.columns.lengths(kWidth, 3);
    for (size_t column = 0; column < columns.size(); ++column) {
      size_t width = std::max<size_t>(std::lround(lengths[column]) - 1,
                                      std::to_string(columns[column].begin).size());
      for (size_t row = 0; row < grid.rows.bands.size(); ++row) {
        width = std::max(width, count_characters(grid.at(row, column).ranks) + 2);
      }
      widths_.push_back(width);
    }
    if (has_rows()) {
      margin_ =
          std::max(std::to_string(grid.rows.bands.back().end).size(), grid.rows.name.size()) + 1;
    }
  }

  std::string print() const {
    const std::vector<Run>& rows = grid_.rows.bands;
    const std::vector<double> heights = grid_.rows.lengths(rows.size() > 1 ? kHeight : 1, 1);
    std::string lines = grid_.columns.name.empty() ? "" : column_numbers();
    for (size_t row = 0; row < rows.size(); ++row) {
      lines += row == 0 ? rule(0, "┌", "┬", "┐") : rule(rows[row].begin, "├", "┼", "┤");
      const long height = std::lround(heights[row]);
      for (long line = 0; line < height; ++line) {
        lines += repeated(" ", margin_);
        for (size_t column = 0; column < widths_.size(); ++column) {
          lines += "│" + centred(line == (height - 1) / 2 ? grid_.at(row, column).ranks : "",
                                 widths_[column]);
        }
        lines += "│\n";
      }
    }
    return lines + rule(rows.back().end, "└", "┴", "┘") +
           (has_rows() ? grid_.rows.name + "\n" : "");
  }

 private:
  bool has_rows() const { return !grid_.rows.name.empty(); }

  std::string column_numbers() const {
    std::string line = repeated(" ", margin_);
    for (size_t column = 0; column < widths_.size(); ++column) {
      const std::string number = std::to_string(grid_.columns.bands[column].begin);
      line += number + repeated(" ", widths_[column] + 1 - number.size());
    }
    return line + std::to_string(grid_.columns.bands.back().end) + "  " + grid_.columns.name + "\n";
  }

  std::string rule(int64_t index, const char* left, const char* middle, const char* right) const {
    const std::string number = has_rows() ? std::to_string(index) + " " : "";
    std::string line = repeated(" ", margin_ - number.size()) + number;
    for (size_t column = 0; column < widths_.size(); ++column) {
      line += (column == 0 ? left : middle) + repeated("─", widths_[column]);
    }
    return line + right + "\n";
  }

  const Sketch::Grid& grid_;
  std::vector<size_t> widths_;
  size_t margin_ = 0;
};

std::string print(const Sketch& sketch) {
  std::string lines = sketch.title + "\n";
  for (const Sketch::Grid& grid : sketch.grids) lines += GridPrinter(grid).print();
  if (!sketch.empty_ranks.empty()) lines += "Empty: " + sketch.empty_ranks + "\n";
  for (const std::string& note : sketch.notes) lines += note + "\n";
  return lines;
}

}  // namespace

std::string draw(const DTensor& x) { return print(detail::make_sketch(x, kMostBands)); }

std::string draw(const Layout& layout) { return print(detail::make_sketch(layout, kMostBands)); }

}  // namespace tessera
