#include "tessera/tensor/cpu/rows.h"

#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::cpu {

Rows::Rows(std::span<const Tensor* const> tensors) : count_(static_cast<int>(tensors.size())) {
  const Shape& shape = tensors[0]->shape();
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) continue;
    std::array<int64_t, 4> strides{};
    bool merges = !shape_.empty();
    for (int t = 0; t < count_; ++t) {
      const int own = dim - (shape.size() - tensors[t]->ndim());
      if (own >= 0 && tensors[t]->shape()[own] != 1) strides[t] = tensors[t]->strides()[own];
      merges = merges && strides_[t].back() == strides[t] * shape[dim];
    }
    if (!merges) shape_.push_back(1);
    shape_.back() *= shape[dim];
    for (int t = 0; t < count_; ++t) {
      if (!merges) strides_[t].push_back(0);
      strides_[t].back() = strides[t];
    }
  }
  const bool single = shape_.empty();
  if (single) shape_.push_back(1);
  for (int t = 0; t < count_; ++t) {
    if (single) strides_[t].push_back(1);
    bases_[t] = output_bytes(*tensors[t]);
    item_sizes_[t] = item_size(tensors[t]->dtype());
  }
}

}  // namespace tessera::detail::cpu
