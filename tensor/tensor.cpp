#include "tessera/tensor/tensor.h"

#include "tessera/base/detail/format.h"
#include "tessera/tensor/detail/kernels.h"
#include "tessera/tensor/detail/region.h"

namespace tessera {

using detail::fail;
using detail::kernels;

Tensor Tensor::empty(const Shape& shape, DType dtype, Device device) {
  detail::check_shape("empty", shape);
  Tensor made;
  made.shape_ = shape;
  made.strides_ = detail::row_major_strides(shape);
  made.dtype_ = dtype;
  made.device_ = device;
  made.storage_ = detail::Storage(made.nbytes(), device);
  made.data_ = made.storage_.data();
  return made;
}

Tensor Tensor::full(const Shape& shape, Scalar value, DType dtype, Device device) {
  Tensor made = empty(shape, dtype, device);
  if (const auto* run = kernels(made)) run->fill(value, made);
  return made;
}

Tensor Tensor::for_values(int64_t count, const Shape& shape, DType dtype) {
  return empty(detail::infer_shape("Tensor::from", {count}, shape), dtype);
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int dim = ndim() - 1; dim >= 0; --dim) {
    if (shape_[dim] != 1 && strides_[dim] != expected) return numel() == 0;
    expected *= shape_[dim];
  }
  return true;
}

void Tensor::check_access(DType dtype) const {
  if (!defined()) fail("Tensor: an undefined tensor has no values");
  if (device_ == Device::meta) {
    fail("Tensor: a tensor of shape {} on the meta device has no values to read or write", shape_);
  }
  if (dtype != dtype_) fail("Tensor: the data is {}, not {}; convert it with to()", dtype_, dtype);
}

void Tensor::check_single() const {
  if (numel() != 1) fail("item: the shape {} has {} elements, not one", shape_, numel());
}

std::byte* Tensor::mutable_bytes() {
  if (!is_writable()) *this = clone();
  return data_;
}

Tensor Tensor::clone() const {
  if (!defined()) fail("Tensor: an undefined tensor has no values");
  Tensor copy = empty(shape_, dtype_, device_);
  if (const auto* run = kernels(copy)) run->copy(*this, copy);
  return copy;
}

Tensor Tensor::to(DType dtype) const {
  if (dtype == dtype_ || !defined()) return *this;
  Tensor converted = empty(shape_, dtype, device_);
  if (const auto* run = kernels(converted)) run->copy(*this, converted);
  return converted;
}

Tensor Tensor::to(Device device) const {
  if (device == device_ || !defined()) return *this;
  check_access(dtype_);
  return empty(shape_, dtype_, device);
}

void Tensor::write(const Selection& selection, const Tensor& source) & {
  detail::check_selection("write", selection, shape_);
  if (source.shape() != shape_of(selection) || source.dtype() != dtype_) {
    fail("write: the selection takes {}{}, but the source is {}{}", dtype_, shape_of(selection),
         source.dtype(), source.shape());
  }
  if (device_ != Device::meta) source.check_access(dtype_);
  // Held first, so that a source that is this very tensor makes it unshare.
  const detail::Region from(source);
  mutable_bytes();
  detail::copy_region(from, detail::Region(*this, selection));
}

bool identical(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined()) return a.defined() == b.defined();
  if (a.dtype() != b.dtype() || a.shape() != b.shape() || a.device() != b.device()) return false;
  if (a.device() == Device::meta) return true;
  return std::memcmp(a.contiguous().bytes(), b.contiguous().bytes(), a.nbytes()) == 0;
}

}  // namespace tessera
