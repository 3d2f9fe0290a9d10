#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "tessera/base/shape.h"

namespace tessera {

/// The indices begin, begin + 1, ..., end - 1.
struct Run {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Run&) const = default;
};

/// A set of indices, as ascending runs that are not empty and do not touch.
class Runs {
 public:
  Runs() = default;
  Runs(std::initializer_list<Run> ascending);

  /// The indices [begin, end).
  static Runs range(int64_t begin, int64_t end) { return {Run{begin, end}}; }
  /// The union of disjoint runs in any order.
  static Runs merge(std::vector<Run> runs);

  /// Adds a run behind all the others.
  void append(Run run);

  /// The number of indices.
  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int run_count() const { return runs_.size(); }
  const Run* begin() const { return runs_.begin(); }
  const Run* end() const { return runs_.end(); }
  /// The lowest index, or 0 if there is none.
  int64_t first() const { return empty() ? 0 : runs_.front().begin; }
  std::vector<int64_t> to_vector() const;

  /// The members that lie in `range`. Its time grows with their runs, not with all.
  Runs within(Run range) const;
  /// The members at `positions`, where the lowest member has position 0.
  Runs take(const Runs& positions) const;
  /// The positions of those members that are also in `other`. `take` undoes it.
  Runs positions_of(const Runs& other) const;

  bool operator==(const Runs&) const = default;

 private:
  SmallVector<Run, 2> runs_;
  int64_t size_ = 0;
};

Runs intersect(const Runs& a, const Runs& b);
/// "0:3+6:9", or "-" for no index.
std::string to_string(const Runs& runs);

/// A product of index sets, one for each dim of a tensor.
using Selection = std::vector<Runs>;

/// Every index of `shape`.
Selection select_all(const Shape& shape);
Shape shape_of(const Selection& selection);
/// `Runs::positions_of` for each dim.
Selection positions_of(const Selection& whole, const Selection& part);

}  // namespace tessera
