#pragma once

#include <optional>

#include "tessera/nn/parameter.h"

namespace tessera::detail {

/// `all_rows`, but with zeros in the row `padding_idx`. Errors name `layer`.
nn::Initializer table_initializer(std::string_view layer, int64_t rows,
                                  const nn::Initializer& all_rows,
                                  std::optional<int64_t> padding_idx);

}  // namespace tessera::detail
