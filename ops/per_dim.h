#pragma once

#include <concepts>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "tessera/base/shape.h"

namespace tessera {

/// A number for each spatial dim, or one for them all: `3` or `{3, 5}`.
class PerDim {
 public:
  PerDim() = default;
  template <std::integral Number>
  PerDim(Number all) : values_{static_cast<int64_t>(all)} {}
  PerDim(std::initializer_list<int64_t> each) : values_(each) {}
  PerDim(const std::vector<int64_t>& each) : values_(each) {}
  PerDim(Shape each) : values_(std::move(each)) {}

  bool empty() const { return values_.empty(); }
  /// One for each of `dims`. It refuses any below `least`, as the option `name` of `op`.
  Shape resolve(std::string_view op, std::string_view name, int dims, int64_t least) const;

 private:
  Shape values_;
};

}  // namespace tessera
