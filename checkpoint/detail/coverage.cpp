#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/checkpoint/detail/index.h"

namespace tessera::detail {
namespace {

constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;

// Index i of a dim weighs h(i + 1) - h(i) for a hash h, so that a run weighs h(end) - h(begin). An
// element weighs the product of its indices. The pieces' weights then add up to the whole's if they
// hold each element once, and otherwise only by a chance of about ndim / 2^61.
uint64_t weight(const Selection& indices) {
  uint64_t product = 1;
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    const auto h = [dim](int64_t index) { return hash_element(dim, index) % kPrime; };
    uint64_t sum = 0;
    for (const Run run : indices[dim]) sum = (sum + h(run.end) + kPrime - h(run.begin)) % kPrime;
    product = static_cast<uint64_t>(static_cast<__uint128_t>(product) * sum % kPrime);
  }
  return product;
}

}  // namespace

std::string coverage_fault(const IndexedTensor& tensor) {
  const int64_t whole = numel(tensor.shape);
  int64_t count = 0;
  uint64_t sum = 0;
  for (const StoredPiece& piece : tensor.pieces) {
    count += numel(shape_of(piece.indices));
    if (count > whole) return text("pieces overlap: they hold more than its {} elements", whole);
    sum = (sum + weight(piece.indices)) % kPrime;
  }
  if (count < whole) {
    return text("pieces are missing: {} of its {} elements are held", count, whole);
  }
  return sum == weight(select_all(tensor.shape)) ? "" : "pieces overlap, and leave a gap elsewhere";
}

}  // namespace tessera::detail
