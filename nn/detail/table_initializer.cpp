#include "tessera/nn/detail/table_initializer.h"

#include "tessera/base/detail/format.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/shapes.h"

namespace tessera::detail {

nn::Initializer table_initializer(std::string_view layer, int64_t rows,
                                  const nn::Initializer& all_rows,
                                  std::optional<int64_t> padding_idx) {
  if (!padding_idx) return all_rows;
  const int64_t given = *padding_idx;
  if (given < -rows || given >= rows)
    fail("{}: padding_idx is {}, but there are {} rows", layer, given, rows);
  if (!all_rows) return {};
  return [all_rows, row = given < 0 ? given + rows : given](
             const Shape& shape, const DeviceMesh& mesh, const Placements& placements) {
    const DTensor table = all_rows(shape, mesh, placements);
    return masked_fill(table, unsqueeze(arange_like(table, 0) == row, 1), 0);
  };
}

}  // namespace tessera::detail
