#include "tessera/tensor/detail/region.h"

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail {

Region::Region(Tensor tensor)
    : tensor_(std::move(tensor)), base_(output_bytes(tensor_)), numel_(tensor_.numel()) {
  if (!tensor_.is_contiguous()) *this = Region(tensor_, select_all(tensor_.shape()));
}

Region::Region(const Tensor& tensor, int64_t first, int64_t count)
    : tensor_(tensor), base_(output_bytes(tensor)), numel_(count) {
  if (base_) base_ += first * item_size(tensor.dtype());
}

Region::Region(const Tensor& tensor, const Selection& selection)
    : tensor_(tensor), base_(output_bytes(tensor)), numel_(tessera::numel(shape_of(selection))) {
  if (numel_ == 0) return;
  const int64_t item = item_size(tensor.dtype());
  for (int dim = tensor.ndim() - 1; dim >= 0; --dim) {
    // Each level's indices are made to start at zero, which lets more levels merge.
    const int64_t stride = tensor.strides()[dim];
    const int64_t first = selection[dim].first();
    if (base_) base_ += first * stride * item;
    if (selection[dim].size() == 1) continue;
    const bool merges = !levels_.empty() && levels_.back().indices.run_count() == 1 &&
                        levels_.back().indices.size() * levels_.back().stride == stride;
    const int64_t scale = merges ? levels_.back().indices.size() : 1;
    if (!merges) levels_.push_back({{}, stride});
    Runs indices;
    for (const Run run : selection[dim]) {
      indices.append({(run.begin - first) * scale, (run.end - first) * scale});
    }
    levels_.back().indices = std::move(indices);
  }
  std::ranges::reverse(levels_);
  if (levels_.size() == 1 && levels_[0].stride == 1 && levels_[0].indices.run_count() == 1) {
    levels_.clear();
  }
}

Region Region::in_copy(const Tensor& copy) const {
  Region moved = *this;
  moved.tensor_ = copy;
  moved.base_ = output_bytes(copy) + (base_ - tensor_.storage().data());
  return moved;
}

void check_selection(std::string_view op, const Selection& selection, const Shape& shape) {
  bool fits = std::ssize(selection) == shape.size();
  for (int dim = 0; fits && dim < shape.size(); ++dim) {
    const Runs& runs = selection[dim];
    if (!runs.empty() && runs.run_count() == 0) {
      fail("{}: the Runs for dim {} was moved from; assign it a value first", op, dim);
    }
    fits = runs.empty() || (runs.end() - 1)->end <= shape[dim];
  }
  if (!fits) fail("{}: the selection [{}] does not fit the shape {}", op, join(selection), shape);
}

void copy_region(const Region& from, const Region& to) {
  const Kernels* run = kernels(to.tensor());
  const int64_t count = to.numel();
  if (run == nullptr || count == 0) return;
  if (to.is_dense()) return run->pack(from, 0, count, to.base());
  if (from.is_dense()) return run->unpack(from.base(), to, 0, count);
  // As much as the CPU's cache holds, or as makes a GPU's launches worth their cost.
  const int64_t most = to.tensor().device() == Device::cpu ? 16384 : int64_t{1} << 24;
  Tensor staging =
      Tensor::empty({std::min(count, most)}, to.tensor().dtype(), to.tensor().device());
  for (int64_t first = 0; first < count; first += most) {
    const int64_t piece = std::min(most, count - first);
    run->pack(from, first, piece, staging.mutable_bytes());
    run->unpack(staging.bytes(), to, first, piece);
  }
}

}  // namespace tessera::detail
