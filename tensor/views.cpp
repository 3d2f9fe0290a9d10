// The members of Tensor that rearrange shape and strides.

#include <algorithm>
#include <optional>

#include "tessera/base/detail/format.h"
#include "tessera/tensor/detail/region.h"
#include "tessera/tensor/tensor.h"

namespace tessera {
namespace {

using detail::fail;

/// Strides that show `tensor` as `wanted`. They exist if each stretch of dims that is evenly
/// spaced in memory maps to whole dims of `wanted`.
std::optional<Shape> view_strides(const Tensor& tensor, const Shape& wanted) {
  if (tensor.is_contiguous()) return detail::row_major_strides(wanted);
  Shape strides = Shape::filled(wanted.size(), 1);
  int next = wanted.size() - 1;
  for (int dim = tensor.ndim() - 1; dim >= 0;) {
    const int64_t step = tensor.strides()[dim];
    int64_t stretch = tensor.shape()[dim--];
    if (stretch == 1) continue;
    while (dim >= 0 && (tensor.shape()[dim] == 1 || tensor.strides()[dim] == stretch * step)) {
      stretch *= tensor.shape()[dim--];
    }
    int64_t covered = 1;
    for (; covered < stretch; --next) {
      strides[next] = covered * step;
      covered *= wanted[next];
    }
    if (covered != stretch) return std::nullopt;
  }
  return strides;
}

}  // namespace

Tensor Tensor::reshape(const Shape& shape) const {
  Shape wanted = detail::infer_shape("reshape", shape_, shape);
  const std::optional<Shape> strides = view_strides(*this, wanted);
  Tensor view = strides ? *this : clone();
  view.strides_ = strides ? *strides : detail::row_major_strides(wanted);
  view.shape_ = std::move(wanted);
  return view;
}

Tensor Tensor::permute(const Dims& order) const {
  if (order.size() != ndim()) fail("permute: {} does not list each dim of {}", order, shape_);
  const Dims dims = detail::wrap_dims("permute", order, ndim());
  Tensor view = *this;
  view.shape_ = detail::pick(shape_, dims);
  view.strides_ = detail::pick(strides_, dims);
  return view;
}

Tensor Tensor::transpose(int dim0, int dim1) const {
  dim0 = detail::wrap_dim("transpose", dim0, ndim());
  dim1 = detail::wrap_dim("transpose", dim1, ndim());
  Tensor view = *this;
  std::swap(view.shape_[dim0], view.shape_[dim1]);
  std::swap(view.strides_[dim0], view.strides_[dim1]);
  return view;
}

Tensor Tensor::narrow(int dim, int64_t start, int64_t count, int64_t step) const {
  dim = detail::wrap_dim("narrow", dim, ndim());
  const int64_t extent = shape_[dim];
  const bool starts_inside = start >= 0 && start < extent;
  const bool fits = count == 0 || (count > 0 && starts_inside && step != 0 &&
                                   count - 1 <= (step > 0 ? extent - 1 - start : -start) / step);
  if (!fits) {
    fail("narrow: {} indices from {} in steps of {} do not fit dim {} of {}", count, start, step,
         dim, shape_);
  }
  Tensor view = *this;
  view.shape_[dim] = count;
  if (count > 1) view.strides_[dim] *= step;
  if (data_ && view.numel() > 0) view.data_ += start * strides_[dim] * item_size(dtype_);
  return view;
}

Tensor Tensor::expand(const Shape& shape) const {
  detail::check_shape("expand", shape);
  if (detail::broadcast_shapes("expand", shape_, shape) != shape) {
    fail("expand: the shape {} does not broadcast to {}", shape_, shape);
  }
  if (!defined()) fail("expand: an undefined tensor has no values; assign it one first");
  Tensor view = *this;
  view.shape_ = shape;
  view.strides_ = Shape::filled(shape.size(), 0);
  const int added = shape.size() - ndim();
  for (int dim = 0; dim < ndim(); ++dim) {
    if (shape_[dim] != 1) view.strides_[added + dim] = strides_[dim];
  }
  return view;
}

Tensor detail::strided_view(const Tensor& x, const Shape& shape, const Shape& strides) {
  Tensor view = x;
  view.shape_ = shape;
  view.strides_ = strides;
  return view;
}

Tensor Tensor::view_as_real() const {
  if (!is_complex(dtype_)) fail("view_as_real: the tensor is {}, not complex", dtype_);
  Tensor view = *this;
  view.dtype_ = real_type(dtype_);
  for (int64_t& stride : view.strides_) stride *= 2;
  view.shape_.push_back(2);
  view.strides_.push_back(1);
  return view;
}

Tensor Tensor::view_as_complex() const {
  if (!is_floating(dtype_) || detail::is_half(dtype_) || ndim() == 0 || shape_.back() != 2) {
    fail("view_as_complex: the tensor is {}{}; it must be float32 or float64, with a last dim of 2",
         dtype_, shape_);
  }
  const DType dtype = promote_types(dtype_, DType::complex64);
  const int last = ndim() - 1;
  const bool fits =
      strides_[last] == 1 && reinterpret_cast<uintptr_t>(data_) % item_size(dtype) == 0 &&
      std::ranges::all_of(strides_.slice(0, last), [](int64_t stride) { return stride % 2 == 0; });
  Tensor view = fits ? *this : clone();
  view.dtype_ = dtype;
  view.shape_ = shape_.slice(0, last);
  view.strides_ = view.strides_.slice(0, last);
  for (int64_t& stride : view.strides_) stride /= 2;
  return view;
}

Tensor Tensor::select(const Selection& selection) const {
  detail::check_selection("select", selection, shape_);
  const auto scattered = [](const Runs& runs) { return runs.run_count() > 1; };
  if (std::ranges::any_of(selection, scattered)) {
    Tensor copy = empty(shape_of(selection), dtype_, device_);
    detail::copy_region(detail::Region(*this, selection), detail::Region(copy));
    return copy;
  }
  Tensor view = *this;
  for (int dim = 0; dim < ndim(); ++dim) {
    const Runs& runs = selection[dim];
    if (runs.size() != shape_[dim]) view = view.narrow(dim, runs.first(), runs.size());
  }
  return view;
}

}  // namespace tessera
