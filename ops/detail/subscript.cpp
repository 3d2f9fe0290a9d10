#include "tessera/ops/detail/subscript.h"

#include <algorithm>

#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/selection.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/slicing.h"

namespace tessera::detail {
namespace {

using indexing::Index;

bool is_mask(const DTensor& index) { return index.dtype() == DType::boolean; }

/// How many dims of the tensor an index is for, apart from an ellipsis.
int dims_taken(const Index& index) {
  const Index::Value& value = index.value();
  if (const auto* tensor = std::get_if<DTensor>(&value)) {
    return tensor->defined() && is_mask(*tensor) ? tensor->ndim() : 1;
  }
  return std::holds_alternative<int64_t>(value) || std::holds_alternative<indexing::Slice>(value)
             ? 1
             : 0;
}

/// An index that is too far below zero stays as it is, so that the error shows it.
DTensor from_start(const DTensor& index, int64_t extent) {
  const DTensor wide = as_type(index, DType::int64);
  return where(logical_and(wide < 0, wide >= -extent), wide + extent, wide);
}

}  // namespace

Subscript::Subscript(std::string_view op, const Shape& shape, const std::vector<Index>& indices)
    : op_(op) {
  const std::vector<Pick> picks = sort_indices(shape, indices);
  std::ranges::stable_sort(windows_, {}, [&](const Slicing& slicing) {
    return static_cast<double>(slicing.window.count) / static_cast<double>(shape[slicing.dim]);
  });
  order_ = all_dims(shape_.size());
  if (picks.empty()) return;
  place_picked_dims(picks);
  picks_ =
      picks.size() == 1 && is_mask(picks[0].index) ? flatten(picks[0].index) : merged_index(picks);
}

std::vector<Subscript::Pick> Subscript::sort_indices(const Shape& shape,
                                                     const std::vector<Index>& indices) {
  int taken = 0;
  int ellipses = 0;
  for (const Index& index : indices) {
    taken += dims_taken(index);
    ellipses += std::holds_alternative<indexing::EllipsisType>(index.value()) ? 1 : 0;
  }
  if (taken > shape.size())
    fail("{}: the indices are for {} dims, but the shape is {}", op_, taken, shape);
  if (ellipses > 1) fail("{}: there are {} ellipses; use Slice() for all but one", op_, ellipses);

  std::vector<Pick> picks;
  int dim = 0;
  const auto keep_dims = [&](int count) {
    shape_.append(shape.slice(dim, dim + count));
    dim += count;
  };
  const auto add_dim = [&] {
    added_.push_back(shape_.size());
    shape_.push_back(1);
  };
  for (const Index& index : indices) {
    const Index::Value& value = index.value();
    if (const auto* number = std::get_if<int64_t>(&value)) {
      if (*number < -shape[dim] || *number >= shape[dim]) {
        fail("{}: the index {} is out of range for dim {} of the shape {}", op_, *number, dim,
             shape);
      }
      windows_.push_back({dim, {*number < 0 ? *number + shape[dim] : *number, 1}});
      dropped_.push_back(dim++);
    } else if (const auto* slice = std::get_if<indexing::Slice>(&value)) {
      const Window window =
          window_of_slice(op_, shape[dim], slice->start, slice->stop, slice->step);
      if (window.count != shape[dim]) windows_.push_back({dim, window});
      shape_.push_back(window.count);
      ++dim;
    } else if (const auto* tensor = std::get_if<DTensor>(&value)) {
      if (!tensor->defined())
        fail("{}: an index is an undefined tensor; Slice() takes a whole dim", op_);
      if (!is_mask(*tensor)) {
        require_indices(op_, *tensor);
      } else if (tensor->shape() != shape.slice(dim, dim + tensor->ndim())) {
        fail("{}: a mask of shape {} does not fit the shape {} from dim {} on", op_,
             tensor->shape(), shape, dim);
      }
      // A mask without dims is one for a new dim.
      const int count = dims_taken(index);
      picks.push_back({shape_.size(), count == 0 ? unsqueeze(*tensor, 0) : *tensor});
      count == 0 ? add_dim() : keep_dims(count);
    } else if (std::holds_alternative<Index::NewDim>(value)) {
      add_dim();
    } else {
      keep_dims(shape.size() - taken);
    }
  }
  keep_dims(shape.size() - dim);
  return picks;
}

// What is picked takes the place of its dims if those are neighbours, and else comes first. A
// tensor without dims counts as a number, whose dim is gone by then.
void Subscript::place_picked_dims(const std::vector<Pick>& picks) {
  Dims picked;
  Dims places;
  for (const Pick& pick : picks) {
    if (pick.index.ndim() > 0) places.push_back(pick.dim - picked.size());
    for (int i = 0; i < (is_mask(pick.index) ? pick.index.ndim() : 1); ++i)
      picked.push_back(pick.dim + i);
  }
  dim_ = places.empty() ? picked[0] : places.front() == places.back() ? places.front() : 0;
  Dims others;
  for (const int dim : order_) {
    if (!picked.contains(dim)) others.push_back(dim);
  }
  order_ = others.slice(0, dim_);
  order_.append(picked);
  order_.append(others.slice(dim_, others.size()));
  picked_extents_ = detail::pick(shape_, picked);
}

DTensor Subscript::merged_index(const std::vector<Pick>& picks) const {
  DTensor merged;
  for (const Pick& pick : picks) {
    const bool masks = is_mask(pick.index);
    const int64_t extent = masks ? pick.index.numel() : shape_[pick.dim];
    const DTensor index =
        masks ? squeeze(nonzero(flatten(pick.index)), 1) : from_start(pick.index, extent);
    // The look-up checks only the merged index.
    if (picks.size() > 1 && !masks) check_range(op_, index, extent);
    if (merged.defined()) broadcast_shapes(op_, merged.shape(), index.shape());
    merged = merged.defined() ? merged * extent + index : index;
  }
  return merged;
}

DTensor Subscript::arranged(const DTensor& windowed) const {
  DTensor x = dropped_.empty() ? windowed : squeeze(windowed, dropped_);
  for (const int dim : added_) x = unsqueeze(x, dim);
  if (!std::ranges::is_sorted(order_)) x = permute(x, order_);
  return picked_extents_.size() > 1 ? flatten(x, dim_, dim_ + picked_extents_.size() - 1) : x;
}

DTensor Subscript::restored(const DTensor& arranged) const {
  DTensor x = picked_extents_.size() > 1 ? unflatten(arranged, dim_, picked_extents_) : arranged;
  Dims back = order_;
  for (int dim = 0; dim < order_.size(); ++dim) back[order_[dim]] = dim;
  if (!std::ranges::is_sorted(back)) x = permute(x, back);
  if (!added_.empty()) x = squeeze(x, added_);
  for (const int dim : dropped_) x = unsqueeze(x, dim);
  return x;
}

bool Subscript::is_arranged() const {
  return dropped_.empty() && added_.empty() && picked_extents_.size() <= 1;
}

}  // namespace tessera::detail
