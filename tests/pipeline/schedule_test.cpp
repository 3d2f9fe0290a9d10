#include "tessera/pipeline/schedule.h"

#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <span>

#include "tessera/pipeline/detail/balance.h"
#include "tessera/pipeline/schedule_picture.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using nn::PipelineAction;
using nn::PipelineSchedule;

PipelineAction f(int stage, int part) { return {PipelineAction::Kind::forward, stage, part}; }
PipelineAction b(int stage, int part) { return {PipelineAction::Kind::backward, stage, part}; }
PipelineAction i(int stage, int part) {
  return {PipelineAction::Kind::input_gradient, stage, part};
}
PipelineAction w(int stage, int part) {
  return {PipelineAction::Kind::weight_gradient, stage, part};
}

PipelineSchedule schedule_of(std::vector<std::vector<PipelineAction>> lists) {
  return PipelineSchedule(std::move(lists));
}

/// The least that the costliest stage can cost, by trying every way.
double least_largest(std::span<const double> costs, int stages) {
  double best = INFINITY;
  double first = 0;
  for (size_t count = 0; count <= costs.size();
       first += count < costs.size() ? costs[count] : 0, ++count) {
    if (stages > 1)
      best = std::min(best, std::max(first, least_largest(costs.subspan(count), stages - 1)));
  }
  return stages > 1 ? best : first;
}

TEST_CASE("GPipe and 1F1B idle for (p - 1) / (m + p - 1), and hold m and p - rank micro-batches") {
  for (int p = 1; p <= 9; ++p) {
    for (int m = 1; m <= 20; ++m) {
      INFO(p, " ranks, ", m, " micro-batches");
      const PipelineSchedule gpipe = PipelineSchedule::gpipe(p, m);
      const PipelineSchedule alternating = PipelineSchedule::one_f_one_b(p, m);
      const double idle = (p - 1.0) / (m + p - 1);
      CHECK(gpipe.timeline().idle_share == doctest::Approx(idle));
      CHECK(alternating.timeline().idle_share == doctest::Approx(idle));
      for (int rank = 0; rank < p; ++rank) {
        CHECK(gpipe.peak_activations(rank) == m);
        CHECK(alternating.peak_activations(rank) == std::min(p - rank, m));
      }
    }
  }
}

TEST_CASE(
    "interleaving v stages divides the bubble by v, and holds p v + p - 1 of their forwards") {
  for (int p = 2; p <= 8; ++p) {
    for (int v = 2; v <= 4; ++v) {
      for (const int m : {2 * p, 3 * p, 5 * p}) {
        INFO(p, " ranks, ", v, " stages each, ", m, " micro-batches");
        const PipelineSchedule schedule = PipelineSchedule::interleaved(p, m, v);
        const double ideal = 3.0 * v * m;
        CHECK((schedule.timeline().end - ideal) / ideal == doctest::Approx((p - 1.0) / (v * m)));
        CHECK(schedule.peak_activations(0) == p * v + p - 1);
      }
    }
  }
}

TEST_CASE("ZB-H1 has a bubble of (p - 1)(F + B - W), and no more activations than 1F1B") {
  for (int p = 1; p <= 8; ++p) {
    for (const int m : {2 * p, 2 * p + 1, 5 * p}) {
      for (const auto& times : {std::array{1.0, 1.0, 1.0}, {1.0, 1.2, 0.8}, {2.0, 3.0, 1.0}}) {
        INFO(p, " ranks, ", m, " micro-batches, B takes ", times[1]);
        const auto duration = [&](const PipelineAction& action) {
          using enum PipelineAction::Kind;
          return times[action.kind == forward ? 0 : action.kind == input_gradient ? 1 : 2];
        };
        const auto [forward, input, weight] = times;
        CHECK(
            PipelineSchedule::zero_bubble(p, m).timeline(duration).end ==
            doctest::Approx(m * (forward + input + weight) + (p - 1) * (forward + input - weight)));
      }
      for (int rank = 0; rank < p; ++rank)
        CHECK(PipelineSchedule::zero_bubble(p, m).peak_activations(rank) == p);
    }
  }
}

TEST_CASE(
    "each known schedule exists for any number of micro-batches, and is never slower than in "
    "turn") {
  for (const char* name : {"gpipe", "1f1b", "interleaved", "zero-bubble"}) {
    for (int p = 1; p <= 6; ++p) {
      for (int v = 1; v <= 4; ++v) {
        for (int m = 1; m <= 19; ++m) {
          INFO(name, ": ", p, " ranks, ", v, " stages each, ", m, " micro-batches");
          const PipelineSchedule schedule = PipelineSchedule::named(name, p, m, v);
          CHECK(schedule.stages() == p * v);
          // That is the time if only the filling and the draining of all stages were idle.
          CHECK(schedule.timeline().end <= 3 * (v * m + p * v - 1));
        }
      }
    }
  }
}

TEST_CASE("a transfer delays only what comes from another rank") {
  CHECK(PipelineSchedule::gpipe(3, 1).timeline({}, 0.5).end == 9 + 4 * 0.5);
  CHECK(PipelineSchedule::gpipe(1, 1, 3).timeline({}, 0.5).end == 9);
  CHECK_ERROR(PipelineSchedule::gpipe(1, 1).timeline({}, -1), "transfer", "-1");
  CHECK_ERROR(PipelineSchedule::gpipe(1, 1).timeline([](const PipelineAction&) { return NAN; }),
              "forward of stage 0", "nan");
}

TEST_CASE("a schedule with missing work, double work or a cycle is refused by name") {
  CHECK_ERROR(schedule_of({}), "no ranks");
  CHECK_ERROR(schedule_of({{f(0, 0), b(0, 0)}, {}}), "rank 1 has no actions");
  CHECK_ERROR(schedule_of({{f(0, 0)}}), "the backward of stage 0 for micro-batch 0 is missing");
  CHECK_ERROR(schedule_of({{f(0, 0), i(0, 0)}}), "weight gradient of stage 0", "missing");
  CHECK_ERROR(schedule_of({{f(0, 1), b(0, 1)}}), "forward of stage 0 for micro-batch 0", "missing");
  CHECK_ERROR(schedule_of({{f(1, 0), b(1, 0)}}), "forward of stage 0", "missing");
  CHECK_ERROR(schedule_of({{f(0, 0), f(0, 0), b(0, 0)}}), "stands twice");
  CHECK_ERROR(schedule_of({{f(0, 0), b(0, 0), w(0, 0)}}), "both");
  CHECK_ERROR(schedule_of({{f(0, 0)}, {b(0, 0)}}), "stage 0 is on the ranks 0 and 1");
  CHECK_ERROR(schedule_of({{f(-1, 0)}}), "stage -1", "from 0");
  CHECK_ERROR(schedule_of({{f(INT32_MAX, INT32_MAX)}}), "at most");
  CHECK_ERROR(schedule_of({{b(0, 0), f(0, 0)}}), "cycle", "rank 0 cannot start the backward");
  CHECK_ERROR(schedule_of({{f(0, 0), w(0, 0), i(0, 0)}}), "cycle", "before the input gradient");
  CHECK_ERROR(
      schedule_of({{f(0, 0), b(0, 0), f(0, 1), b(0, 1)}, {f(1, 0), f(1, 1), b(1, 0), b(1, 1)}}),
      "cycle", "rank 0 cannot start the backward of stage 0 for micro-batch 0",
      "rank 1 cannot start the forward of stage 1 for micro-batch 1");
  CHECK_ERROR(PipelineSchedule::named("zb", 2, 2), "\"zb\"", "zero-bubble");
  CHECK_ERROR(PipelineSchedule::gpipe(2, 0), "0 micro-batches");
  CHECK_ERROR(PipelineSchedule::gpipe(1 << 20, 1 << 20), "at most");
}

TEST_CASE("a schedule is drawn along the time, with its idle share and its peaks") {
  const std::string picture = draw(PipelineSchedule::one_f_one_b(2, 3));
  CHECK(
      picture.starts_with("ranks: 2, stages: 2, micro-batches: 3, idle: 25.0%\n"
                          "rank 0  F0 F1 .  .  B0--- F2 B1--- .  B2---  peak 2\n"
                          "rank 1  .  F0 B0--- F1 B1--- F2 B2--- .  .   peak 1\n"));
  const PipelineSchedule large = PipelineSchedule::zero_bubble(4, 500, 2);
  CHECK(draw(large).find("0F0") != std::string::npos);
  CHECK(draw(large).find('~') != std::string::npos);
  CHECK(draw(large).find("0W499") != std::string::npos);
  CHECK(draw(large).size() < 2000);
  const std::string svg = draw_svg(PipelineSchedule::zero_bubble(2, 3));
  for (const char* words : {"<svg ", ">W2</text>", "idle: 10.0%", ">peak 2</text>", "</svg>"}) {
    CHECK_MESSAGE(svg.find(words) != std::string::npos, words);
  }
}

TEST_CASE("no other division has a cheaper costliest stage than the balanced one") {
  CHECK(detail::balanced_counts({1, 4, 4, 4, 4, 6}, 3) == std::vector{3, 2, 1});
  CHECK(detail::balanced_counts(std::vector<double>(7, 0.1), 3) == std::vector{2, 2, 3});
  CHECK(detail::balanced_counts({1, 1}, 3) == std::vector{0, 1, 1});
  std::mt19937 dice(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<double> costs(1 + dice() % 9);
    for (double& cost : costs) cost = static_cast<double>(dice() % 12);
    const int stages = 1 + static_cast<int>(dice() % 5);
    double largest = 0;
    auto next = costs.begin();
    for (const int count : detail::balanced_counts(costs, stages)) {
      largest = std::max(largest, std::reduce(next, next + count));
      next += count;
    }
    CHECK(next == costs.end());
    CHECK(largest == least_largest(costs, stages));
  }
}

}  // namespace
}  // namespace tessera::testing
