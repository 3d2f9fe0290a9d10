#pragma once

#include <functional>
#include <map>

#include "tessera/search/detail/selection_problem.h"

namespace tessera::detail {

/// The best trades of time for memory that have been found for one problem.
///
/// It brackets a limit between two solutions, and solves again at the price of memory that makes
/// them equally good, until no solution lies between them. With (1 s, 9 GB) and (4 s, 3 GB) that is
/// 0.5 s for a GB. A branch and bound then uses the room that the fitting one leaves.
class Frontier {
 public:
  explicit Frontier(SelectionProblem problem) : problem_(std::move(problem)) {}

  struct Point {
    Assignment states;
    double seconds;
    double bytes;
  };
  const std::vector<Point>& points() const { return points_; }

  /// The best at this price, in seconds for a byte.
  Point at_price(double price);
  /// The best at this share of a price at which time hardly counts.
  Point smallest(double share = 1);
  /// For each of the two variables that take longest, adds the fastest solutions with so many other
  /// states of it.
  void add_alternatives(int count);
  /// The fastest that it finds whose `peak` is within `most_bytes`, or else the smallest. A peak
  /// rises and falls with the problem's bytes.
  Point within(double most_bytes, const std::function<double(const Assignment&)>& peak);

 private:
  Point add(Assignment states);

  SelectionProblem problem_;
  std::vector<Point> points_;
  std::map<double, Point> by_price_;
};

}  // namespace tessera::detail
