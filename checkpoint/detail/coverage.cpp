#include "tessera/checkpoint/detail/coverage.h"

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/checksum.h"

namespace tessera::detail {

// Index i of a dim weighs h(i + 1) - h(i) for a hash h, so that a run weighs h(end) - h(begin). An
// element weighs the product of its indices. The pieces' weights then add up to the whole's if they
// hold each element once, and otherwise only by a chance of about ndim / 2^61.
uint64_t selection_weight(const Selection& indices) {
  uint64_t product = 1;
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    const auto h = [dim](int64_t index) { return hash_element(dim, index) % kWeightModulus; };
    uint64_t sum = 0;
    for (const Run run : indices[dim])
      sum = (sum + h(run.end) + kWeightModulus - h(run.begin)) % kWeightModulus;
    product = static_cast<uint64_t>(static_cast<__uint128_t>(product) * sum % kWeightModulus);
  }
  return product;
}

std::string coverage_fault(const IndexedTensor& tensor) {
  const int64_t whole = numel(tensor.shape);
  int64_t count = 0;
  uint64_t sum = 0;
  for (const ListedPiece& piece : tensor.pieces) {
    count += numel(shape_of(piece.indices));
    if (count > whole) return text("pieces overlap: they hold more than its {} elements", whole);
    sum = (sum + selection_weight(piece.indices)) % kWeightModulus;
  }
  if (count < whole) {
    return text("pieces are missing: {} of its {} elements are held", count, whole);
  }
  return sum == selection_weight(select_all(tensor.shape))
             ? ""
             : "pieces overlap, and leave a gap elsewhere";
}

}  // namespace tessera::detail
