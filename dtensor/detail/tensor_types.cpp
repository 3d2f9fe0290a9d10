#include "tessera/dtensor/detail/tensor_types.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/detail/collective.h"

namespace tessera::detail {

std::vector<TensorType> gather_types(std::string_view op, const Communicator& group,
                                     const Tensor& x) {
  constexpr int kMostDims = 14;
  constexpr int kRow = kMostDims + 2;
  if (x.ndim() > kMostDims) {
    fail("{}: the shape {} has more than {} dims", op, x.shape(), kMostDims);
  }
  // A sum of rows that are zero but for each member's own needs fewer messages than a gather.
  std::vector<int64_t> table(static_cast<size_t>(group.size()) * kRow);
  int64_t* own = &table[static_cast<size_t>(group.rank()) * kRow];
  own[0] = x.defined() ? 1 + static_cast<int64_t>(x.dtype()) : 0;
  own[1] = x.ndim();
  std::copy(x.shape().begin(), x.shape().end(), own + 2);

  const Scoped<std::string_view> serving(RankContext::current().current_op, op);
  const Tensor rows = Tensor::from(table);
  table = group
              .start({.description = {CollectiveKind::all_reduce, DType::int64, rows.shape()},
                      .input = rows,
                      .result = Tensor::empty(rows.shape(), DType::int64),
                      .is_control = true})
              .wait()
              .to_vector<int64_t>();
  std::vector<TensorType> types;
  for (auto row = table.begin(); row != table.end(); row += kRow) {
    types.push_back({row[0] != 0, static_cast<DType>(std::max<int64_t>(row[0] - 1, 0)),
                     std::vector<int64_t>(row + 2, row + 2 + row[1])});
  }
  return types;
}

}  // namespace tessera::detail
