#include "tessera/ops/per_dim.h"

#include <algorithm>

#include "tessera/base/detail/format.h"

namespace tessera {

Shape PerDim::resolve(std::string_view op, std::string_view name, int dims, int64_t least) const {
  // Products of two such numbers cannot overflow.
  constexpr int64_t kMost = int64_t{1} << 30;
  if (values_.size() != 1 && values_.size() != dims)
    detail::fail("{}: {} is {}; give one number, or one for each of {} dims", op, name, values_,
                 dims);
  if (std::ranges::min(values_) < least || std::ranges::max(values_) > kMost)
    detail::fail("{}: {} is {}; it must be from {} to 2^30", op, name, values_, least);
  return values_.size() == dims ? values_ : Shape::filled(dims, values_[0]);
}

}  // namespace tessera
