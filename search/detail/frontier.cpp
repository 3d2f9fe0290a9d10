#include "tessera/search/detail/frontier.h"

#include <algorithm>
#include <numeric>

#include "tessera/search/detail/elimination.h"
#include "tessera/search/detail/solver.h"

namespace tessera::detail {
namespace {

constexpr int kMostNarrowings = 16;
/// It stops where the room that is left could gain less than this share of the time.
constexpr double kLeastGain = 0.004;
/// In a larger problem, the branch and bound would not come far within its budget.
constexpr size_t kMostVariablesToFill = 64;
/// At the highest price, all of the fastest solution's memory costs so many times its seconds.
constexpr double kHighestPrice = 300;

}  // namespace

Frontier::Point Frontier::add(Assignment states) {
  const auto known = std::ranges::find(points_, states, &Point::states);
  if (known != points_.end()) return *known;
  const double seconds = problem_.seconds(states);
  const double bytes = problem_.bytes(states);
  return points_.emplace_back(Point{std::move(states), seconds, bytes});
}

Frontier::Point Frontier::at_price(double price) {
  if (!by_price_.contains(price))
    by_price_.emplace(price, add(solve_by_elimination(problem_, price)));
  return by_price_.at(price);
}

Frontier::Point Frontier::smallest(double share) {
  const Point fastest = at_price(0);
  return at_price(share * kHighestPrice * std::max(fastest.seconds, 1e-9) /
                  std::max(fastest.bytes, 1.0));
}

void Frontier::add_alternatives(int count) {
  const Assignment fastest = at_price(0).states;
  std::vector<size_t> longest(fastest.size());
  std::iota(longest.begin(), longest.end(), 0);
  std::ranges::stable_sort(longest, std::greater(),
                           [&](size_t i) { return problem_.variables[i].seconds[fastest[i]]; });
  longest.resize(std::min<size_t>(longest.size(), 2));
  for (const size_t variable : longest) {
    SelectionProblem narrowed = problem_;
    int state = fastest[variable];
    for (int i = 0; i < count; ++i) {
      narrowed.variables[variable].seconds[state] = kSecondsOfRefusal;
      state = add(solve_by_elimination(narrowed, 0)).states[variable];
    }
  }
}

Frontier::Point Frontier::within(double most_bytes,
                                 const std::function<double(const Assignment&)>& peak) {
  const auto fits = [&](const Point& point) { return peak(point.states) <= most_bytes; };
  Point over = at_price(0);
  if (fits(over)) return over;
  Point under = smallest();
  // The last few bytes may cost any time. A large problem is not followed that far.
  for (const double share : {1e2, 1e4, 1e6}) {
    if (!fits(under) && problem_.variables.size() <= kMostVariablesToFill) under = smallest(share);
  }
  if (!fits(under)) return under;
  for (const auto& [price, point] : by_price_) {
    if (point.bytes <= under.bytes || point.bytes >= over.bytes) continue;
    (fits(point) ? under : over) = point;
  }
  const auto room = [&] { return most_bytes - peak(under.states); };
  double price = 0;
  for (int i = 0; i < kMostNarrowings; ++i) {
    price =
        over.bytes > under.bytes ? (under.seconds - over.seconds) / (over.bytes - under.bytes) : 0;
    if (price <= 0) return under;
    const Point between = at_price(price);
    if (between.bytes <= under.bytes || between.bytes >= over.bytes) break;
    (fits(between) ? under : over) = between;
    if (fits(between) && price * room() < kLeastGain * under.seconds) return under;
  }
  if (problem_.variables.size() > kMostVariablesToFill) return under;
  const Point filled =
      add(Solver(problem_, price).solve_within(under.bytes + room(), under.states));
  return fits(filled) ? filled : under;
}

}  // namespace tessera::detail
