#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// A tensor with a label for each dim, as in einsum.
struct Labelled {
  DTensor tensor;
  Dims labels;
};

/// Refuses operands of two dtypes, or of bool.
void check_dtypes(std::string_view op, DType a, DType b);

/// The product of two tensors, summed over the labels that `result` lacks. No label stands twice in
/// one list; each stands in at least two of the three, with one extent. The operands have one
/// dtype, or are float32 and of a half type.
DTensor contract(const Labelled& a, const Labelled& b, const Dims& result);

/// The same for any number of operands and any labels. Extents of 1 broadcast.
DTensor contract_all(std::string_view op, std::vector<Labelled> operands, const Dims& result);

}  // namespace tessera::detail
