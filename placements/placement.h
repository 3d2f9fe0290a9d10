#pragma once

#include <iosfwd>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tessera/base/reduce_op.h"
#include "tessera/placements/split.h"

namespace tessera {

/// The ranks along a mesh dim each hold a part of the tensor dim `dim`.
struct Shard {
  explicit Shard(int dim, Split split = {}) : dim(dim), split(std::move(split)) {}

  /// Where several mesh dims cut one tensor dim, a lower order cuts first; ties go in mesh order.
  Shard with_order(int value) const {
    Shard changed = *this;
    changed.order = value;
    return changed;
  }

  /// Sees the dim as [outer, factor, inner] and cuts the factor, as a reshape leaves it.
  Shard of_factor(int64_t outer_size, int64_t inner_size) const {
    Shard changed = *this;
    changed.outer = outer_size;
    changed.inner = inner_size;
    return changed;
  }

  bool operator==(const Shard&) const = default;

  int dim;
  Split split;
  int order = 0;
  int64_t outer = 1;
  int64_t inner = 1;
};

/// The ranks along a mesh dim hold the same values.
struct Replicate {
  bool operator==(const Replicate&) const = default;
};

/// The value is the reduction, not yet carried out, of what the ranks along a mesh dim hold.
struct Partial {
  explicit Partial(ReduceOp op = ReduceOp::sum) : op(op) {}

  bool operator==(const Partial&) const = default;

  ReduceOp op;
};

/// How a tensor lies along one mesh dim.
class Placement {
 public:
  Placement(Replicate replicate = {}) : value_(replicate) {}
  Placement(Shard shard) : value_(std::move(shard)) {}
  Placement(Partial partial) : value_(partial) {}

  bool is_replicate() const { return std::holds_alternative<Replicate>(value_); }
  /// Null for any other kind.
  const Shard* shard() const { return std::get_if<Shard>(&value_); }
  const Partial* partial() const { return std::get_if<Partial>(&value_); }

  bool operator==(const Placement&) const = default;

 private:
  std::variant<Replicate, Shard, Partial> value_;
};

/// One placement for each mesh dim.
using Placements = std::vector<Placement>;

/// "Replicate", "Partial(sum)", "Shard(0)", "Shard(1, sizes=[3, 1], order=1)", ...
std::string to_string(const Placement& placement);
/// "(Shard(0), Replicate)"
std::string to_string(const Placements& placements);
std::ostream& operator<<(std::ostream& out, const Placement& placement);

/// Reads what `to_string` writes, and the short forms R, S0, Z0 (zigzag) and P(sum).
Placement parse_placement(std::string_view text);
Placements parse_placements(std::string_view text);

}  // namespace tessera
