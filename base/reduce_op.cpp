#include "tessera/base/reduce_op.h"

#include "tessera/base/detail/names.h"

namespace tessera {

constexpr std::array<std::string_view, 5> kNames = {"sum", "avg", "max", "min", "prod"};

std::string_view to_string(ReduceOp op) { return kNames.at(static_cast<size_t>(op)); }

ReduceOp parse_reduce_op(std::string_view name) {
  return detail::parse_name<ReduceOp>("reduce op", name, kNames);
}

}  // namespace tessera
