#pragma once

#include <string_view>
#include <vector>

#include "tessera/collectives/communicator.h"

namespace tessera::detail {

/// An all-reduce of a few numbers on the host, which keeps ranks in step on behalf of `op`. It is
/// no payload, so traces do not count it. A dry run takes the others to be like its own rank.
std::vector<int64_t> reduce_numbers(std::string_view op, const Communicator& group,
                                    const std::vector<int64_t>& numbers, ReduceOp reduction);

/// An all-reduce whose members must also agree on `details`.
Work checked_all_reduce(const Communicator& group, const Tensor& x, ReduceOp op, uint64_t details);

/// Every member's `own` numbers, as many on each, one after another.
std::vector<int64_t> gather_numbers(std::string_view op, const Communicator& group,
                                    const std::vector<int64_t>& own);

}  // namespace tessera::detail
