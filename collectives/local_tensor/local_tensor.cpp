#include "tessera/collectives/local_tensor.h"

#include <ostream>

#include "tessera/base/detail/format.h"

namespace tessera {
namespace {

using detail::text;

std::string first_difference(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined() || a.dtype() != b.dtype() || a.shape() != b.shape() ||
      a.device() != b.device()) {
    return text("{} against {}", a, b);
  }
  const Tensor left = a.to(Device::cpu).contiguous().reshape({-1});
  const Tensor right = b.to(Device::cpu).contiguous().reshape({-1});
  const auto* differs = std::mismatch(left.bytes(), left.bytes() + a.nbytes(), right.bytes()).first;
  const int64_t index = (differs - left.bytes()) / item_size(a.dtype());
  return text("element {} is {} against {}", detail::unravel(index, a.shape()),
              left.narrow(0, index, 1).item<double>(), right.narrow(0, index, 1).item<double>());
}

}  // namespace

const Tensor& LocalTensor::operator[](int rank) const {
  return by_rank_[detail::check_index("LocalTensor", "rank", rank, size())];
}

Tensor LocalTensor::reconcile() const {
  for (int rank = 1; rank < size(); ++rank) {
    if (!identical(by_rank_[0], by_rank_[rank])) {
      detail::fail("reconcile: ranks 0 and {} differ: {}", rank,
                   first_difference(by_rank_[0], by_rank_[rank]));
    }
  }
  return (*this)[0];
}

std::string to_string(const LocalTensor& tensors) {
  std::string lines;
  for (int rank = 0; rank < tensors.size(); ++rank) {
    lines += text("rank {}: {}\n", rank, tensors[rank]);
  }
  return lines;
}

std::ostream& operator<<(std::ostream& out, const LocalTensor& tensors) {
  return out << to_string(tensors);
}

}  // namespace tessera
