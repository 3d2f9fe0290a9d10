#include "tessera/pipeline/schedule_picture.h"

#include <algorithm>
#include <array>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/atomic_file.h"

namespace tessera {
namespace {

using detail::text;
using nn::PipelineAction;
using nn::PipelineSchedule;

/// A schedule on a grid whose columns are units of time.
class Chart {
 public:
  struct Box {
    PipelineAction action;
    int column;
    int width;
  };

  Chart(const PipelineSchedule& schedule, int most_columns)
      : schedule_(schedule),
        timeline_(schedule.timeline()),
        half_(most_columns / 2),
        hidden_(std::max(static_cast<int>(timeline_.end) - most_columns, 0)) {}

  int columns() const { return static_cast<int>(timeline_.end) - hidden_ + (hidden_ > 0 ? 1 : 0); }
  /// The column that stands for the time which is left out, or -1.
  int gap() const { return hidden_ > 0 ? half_ : -1; }

  std::vector<Box> boxes(int rank) const {
    std::vector<Box> shown;
    for (size_t i = 0; i < schedule_.actions(rank).size(); ++i) {
      const auto start = static_cast<int>(timeline_.by_rank[rank][i].start);
      const auto end = static_cast<int>(timeline_.by_rank[rank][i].end);
      const PipelineAction& action = schedule_.actions(rank)[i];
      if (hidden_ == 0 || start < half_) {
        shown.push_back({action, start, (hidden_ == 0 ? end : std::min(end, half_)) - start});
      } else if (end > half_ + hidden_) {
        const int first = std::max(start, half_ + hidden_);
        shown.push_back({action, first - hidden_ + 1, end - first});
      }
    }
    return shown;
  }

  std::string label(const PipelineAction& action) const {
    const char kind = std::string_view("FBIW").at(static_cast<size_t>(action.kind));
    return is_interleaved() ? text("{}{}{}", action.stage, kind, action.micro_batch)
                            : text("{}{}", kind, action.micro_batch);
  }

  int longest_label() const {
    return static_cast<int>(
        label({{}, schedule_.stages() - 1, schedule_.micro_batches() - 1}).size());
  }

  std::string title() const {
    return text("ranks: {}, stages: {}, micro-batches: {}, idle: {:.1f}%", schedule_.ranks(),
                schedule_.stages(), schedule_.micro_batches(), 100 * timeline_.idle_share);
  }
  std::string name_of(int rank) const {
    return text("rank {:>{}}", rank, std::to_string(schedule_.ranks() - 1).size());
  }
  std::string peak_of(int rank) const { return text("peak {}", schedule_.peak_activations(rank)); }

  std::vector<std::string> legend() const {
    return {text("F forward, B backward, I input gradient, W weight gradient; {}",
                 is_interleaved() ? "1F0 is stage 1 on micro-batch 0" : "F0 is on micro-batch 0"),
            "peak: the most forwards whose activations the rank holds at once"};
  }

 private:
  bool is_interleaved() const { return schedule_.stages() > schedule_.ranks(); }

  const PipelineSchedule& schedule_;
  nn::PipelineTimeline timeline_;
  int half_;
  int hidden_;
};

}  // namespace

std::string draw(const PipelineSchedule& schedule) {
  const Chart chart(schedule, 64);
  const int cell = chart.longest_label() + 1;
  std::string picture = chart.title() + "\n";
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    std::string line;
    for (int column = 0; column < chart.columns(); ++column) {
      line += text("{:<{}}", column == chart.gap() ? "~" : ".", cell);
    }
    for (const auto& [action, column, width] : chart.boxes(rank)) {
      const int length = width * cell - 1;
      line.replace(static_cast<size_t>(column) * cell, length,
                   text("{:-<{}}", chart.label(action), length));
    }
    picture += text("{}  {} {}\n", chart.name_of(rank), line, chart.peak_of(rank));
  }
  return picture + detail::join(chart.legend(), "\n") + "\n";
}

std::string draw_svg(const PipelineSchedule& schedule) {
  constexpr int kRow = 26;
  constexpr int kLetter = 8;
  constexpr int kBorder = 16;
  constexpr std::array<std::string_view, 4> kFills = {"#a9cdf0", "#b4e0ab", "#a5e0dc", "#f8c99b"};
  const Chart chart(schedule, 400);
  const int cell = kLetter * (chart.longest_label() + 1);
  const int left = kBorder + kLetter * static_cast<int>(chart.name_of(0).size() + 1);
  const int right = left + cell * chart.columns();
  std::string body;
  int width = 0;
  int top = kBorder;
  const auto write = [&](int x, const std::string& words) {
    body += text("<text x=\"{}\" y=\"{}\">{}</text>\n", x, top + 17, words);
    width = std::max(width, x + kLetter * static_cast<int>(words.size()));
  };
  const auto fill = [&](int column, int columns, std::string_view colour) {
    body +=
        text("<rect x=\"{}\" y=\"{}\" width=\"{}\" height=\"{}\" fill=\"{}\" stroke=\"white\"/>\n",
             left + cell * column, top, cell * columns, kRow, colour);
  };
  write(kBorder, chart.title());
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    top += kRow;
    write(kBorder, chart.name_of(rank));
    fill(0, chart.columns(), "#eceef1");
    for (const auto& [action, column, columns] : chart.boxes(rank)) {
      fill(column, columns, kFills.at(static_cast<size_t>(action.kind)));
      write(left + cell * column + kLetter / 2, chart.label(action));
    }
    if (chart.gap() >= 0) write(left + cell * chart.gap() + kLetter / 2, "~");
    write(right + kLetter, chart.peak_of(rank));
  }
  for (const std::string& line : chart.legend()) {
    top += kRow;
    write(kBorder, line);
  }
  return text(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0}\" height=\"{1}\" viewBox=\"0 0 {0} "
      "{1}\" "
      "font-family=\"monospace\" font-size=\"13\">\n<rect width=\"100%\" height=\"100%\" "
      "fill=\"white\"/>\n{2}</svg>\n",
      width + kBorder, top + kRow + kBorder, body);
}

void save_svg(const std::string& path, const PipelineSchedule& schedule) {
  detail::write_atomically(path, draw_svg(schedule));
}

}  // namespace tessera
