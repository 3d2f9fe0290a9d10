#include <array>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/inspect/detail/sketch.h"
#include "tessera/inspect/detail/table.h"
#include "tessera/inspect/picture.h"

namespace tessera {
namespace {

using detail::count_characters;
using detail::Sketch;
using detail::text;

constexpr size_t kMostBands = 20;
constexpr double kMargin = 16;
constexpr double kLine = 20;
/// Of a monospaced character at 13 pixels, with some to spare.
constexpr double kCharacter = 8;
constexpr std::array<std::string_view, 11> kColours = {"#a9cdf0", "#f8c99b", "#b4e0ab", "#f3b1b4",
                                                       "#d2bfea", "#f4e49b", "#a5e0dc", "#f5bfdf",
                                                       "#d9c2ad", "#cfe08f", "#c3c9d4"};

double width_of(const std::string& label) {
  return kCharacter * static_cast<double>(count_characters(label));
}

std::string escaped(const std::string& label) {
  std::string safe;
  for (const char c : label) {
    safe += c == '<' ? "&lt;" : c == '>' ? "&gt;" : c == '&' ? "&amp;" : std::string(1, c);
  }
  return safe;
}

/// Draws from the top down, and grows to hold it all.
class Canvas {
 public:
  void add_line(const std::string& line) {
    write(kMargin, bottom_ + kLine / 2, "start", line);
    bottom_ += kLine;
  }

  void add_grid(const Sketch::Grid& grid) {
    const std::vector<Run>& rows = grid.rows.bands;
    const std::vector<Run>& columns = grid.columns.bands;
    double least = width_of(std::to_string(columns.back().end)) + 8;
    for (const Sketch::Cell& cell : grid.cells) least = std::max(least, width_of(cell.ranks) + 12);
    const std::vector<double> widths = grid.columns.lengths(480, least);
    const std::vector<double> heights = grid.rows.lengths(rows.size() > 1 ? 200 : 48, kLine);
    const bool has_rows = !grid.rows.name.empty();
    const double left =
        kMargin + std::max(width_of(std::to_string(rows.back().end)), width_of("dim 0")) + 6;
    const double top = bottom_ + kLine + 6;

    double x = left;
    for (size_t column = 0; column < columns.size() && !grid.columns.name.empty(); ++column) {
      write(x, top - kLine / 2, "middle", std::to_string(columns[column].begin));
      x += widths[column];
    }
    if (!grid.columns.name.empty()) {
      const std::string end = std::to_string(columns.back().end);
      write(x, top - kLine / 2, "middle", end);
      write(x + width_of(end) / 2 + 12, top - kLine / 2, "start", grid.columns.name);
    }
    double y = top;
    for (size_t row = 0; row < rows.size(); y += heights[row++]) {
      if (has_rows) write(left - 6, y + (row == 0 ? 4 : 0), "end", std::to_string(rows[row].begin));
      x = left;
      for (size_t column = 0; column < columns.size(); x += widths[column++]) {
        const Sketch::Cell& cell = grid.at(row, column);
        box(x, y, widths[column], heights[row], cell.ranks,
            text("fill=\"{}\"",
                 cell.shard < 0 ? "#ffffff" : kColours[cell.shard % kColours.size()]));
      }
    }
    if (has_rows) {
      write(left - 6, y, "end", std::to_string(rows.back().end));
      write(left - 6, y += kLine, "end", grid.rows.name);
    }
    bottom_ = y + kLine / 2 + 4;
  }

  void add_empty(const std::string& ranks) {
    const std::string label = "empty: " + ranks;
    box(kMargin, bottom_, width_of(label) + 16, kLine + 4, label,
        R"(fill="none" stroke-dasharray="4 3")");
    bottom_ += kLine + 10;
  }

  std::string finish() const {
    return text(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0:.0f}" height="{1:.0f}" )"
                R"(viewBox="0 0 {0:.0f} {1:.0f}" font-family="monospace" font-size="13">)"
                "\n<rect width=\"100%\" height=\"100%\" fill=\"#ffffff\"/>\n{2}</svg>\n",
                right_ + kMargin, bottom_ + kMargin / 2, body_);
  }

 private:
  /// `y` is the middle of the line.
  void write(double x, double y, std::string_view anchor, const std::string& label) {
    body_ += text("<text x=\"{:.1f}\" y=\"{:.1f}\" text-anchor=\"{}\">{}</text>\n", x, y + 4.5,
                  anchor, escaped(label));
    right_ = std::max(right_, x + (anchor == "start" ? width_of(label) : 0));
  }

  void box(double x, double y, double width, double height, const std::string& label,
           const std::string& style) {
    body_ += text(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" stroke="#333" {}/>)"
                  "\n",
                  x, y, width, height, style);
    write(x + width / 2, y + height / 2, "middle", label);
    right_ = std::max(right_, x + width);
  }

  std::string body_;
  double right_ = 0;
  double bottom_ = kMargin / 2;
};

std::string paint(const Sketch& sketch) {
  Canvas canvas;
  canvas.add_line(sketch.title);
  for (const Sketch::Grid& grid : sketch.grids) canvas.add_grid(grid);
  if (!sketch.empty_ranks.empty()) canvas.add_empty(sketch.empty_ranks);
  for (const std::string& note : sketch.notes) canvas.add_line(note);
  return canvas.finish();
}

}  // namespace

std::string draw_svg(const DTensor& x) { return paint(detail::make_sketch(x, kMostBands)); }

std::string draw_svg(const Layout& layout) {
  return paint(detail::make_sketch(layout, kMostBands));
}

void save_svg(const std::string& path, const DTensor& x) {
  detail::write_atomically(path, draw_svg(x));
}

void save_svg(const std::string& path, const Layout& layout) {
  detail::write_atomically(path, draw_svg(layout));
}

}  // namespace tessera
