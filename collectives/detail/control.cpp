#include "tessera/collectives/detail/control.h"

#include <algorithm>

#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/detail/collective.h"

namespace tessera::detail {

std::vector<int64_t> reduce_numbers(std::string_view op, const Communicator& group,
                                    const std::vector<int64_t>& numbers, ReduceOp reduction) {
  if (RankContext::current().is_dry_run) return numbers;
  const Scoped<std::string_view> serving(RankContext::current().current_op, op);
  const Tensor input = Tensor::from(numbers);
  Collective collective{.description = {CollectiveKind::all_reduce, DType::int64, input.shape()},
                        .input = input,
                        .result = Tensor::empty(input.shape(), DType::int64),
                        .is_control = true};
  collective.description.op = reduction;
  return group.start(std::move(collective)).wait().to_vector<int64_t>();
}

Work checked_all_reduce(const Communicator& group, const Tensor& x, ReduceOp op, uint64_t details) {
  Collective collective{.description = {CollectiveKind::all_reduce, x.dtype(), x.shape(), details},
                        .input = x,
                        .result = Tensor::empty(x.shape(), x.dtype(), x.device())};
  collective.description.op = op;
  return group.start(std::move(collective));
}

std::vector<int64_t> gather_numbers(std::string_view op, const Communicator& group,
                                    const std::vector<int64_t>& own) {
  // A sum of rows that are zero but for each member's own needs fewer messages than a gather.
  std::vector<int64_t> table(group.size() * own.size());
  for (int member = 0; member < group.size(); ++member) {
    if (member != group.rank() && !RankContext::current().is_dry_run) continue;
    std::ranges::copy(own, table.begin() + member * std::ssize(own));
  }
  return reduce_numbers(op, group, table, ReduceOp::sum);
}

}  // namespace tessera::detail
