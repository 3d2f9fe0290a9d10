#include "tessera/tensor/tensor.h"

#include "tessera/base/detail/format.h"
#include "tessera/tensor/cuda/device.h"
#include "tessera/tensor/detail/kernels.h"
#include "tessera/tensor/detail/region.h"
#include "tessera/tensor/meta/meta_kernels.h"

namespace tessera {

using detail::fail;
using detail::kernels;

Tensor::Tensor(detail::Storage storage, const Shape& shape, DType dtype)
    : storage_(std::move(storage)),
      data_(storage_.data()),
      shape_(shape),
      strides_(detail::row_major_strides(shape)),
      dtype_(dtype),
      device_(storage_.block()->device) {}

Tensor Tensor::empty(const Shape& shape, DType dtype, Device device) {
  detail::check_shape("empty", shape);
  return {detail::Storage(tessera::numel(shape) * item_size(dtype), device), shape, dtype};
}

Tensor Tensor::full(const Shape& shape, Scalar value, DType dtype, Device device) {
  if (is_complex(dtype))
    return full({}, value, real_type(dtype), device).to(dtype).expand(shape).clone();
  Tensor made = empty(shape, dtype, device);
  if (const auto* run = kernels(made)) run->fill(value, made);
  return made;
}

Tensor Tensor::for_values(int64_t count, const Shape& shape, DType dtype) {
  return empty(detail::infer_shape("Tensor::from", {count}, shape), dtype);
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  const int64_t* stride = strides_.end();
  for (const int64_t* extent = shape_.end(); extent != shape_.begin(); expected *= *extent) {
    --extent;
    if (*--stride != expected && *extent != 1) return numel() == 0;
  }
  return true;
}

Tensor Tensor::host_values(DType dtype) const { return to(Device::cpu).to(dtype).contiguous(); }

void Tensor::check_has_values() const {
  if (!defined()) fail("Tensor: an undefined tensor has no values");
  if (device_ == Device::meta) {
    detail::refuse_meta_values("Tensor", shape_);
  }
}

void Tensor::check_access(DType dtype) const {
  check_has_values();
  if (device_ == Device::cuda) {
    fail(
        "Tensor: the host cannot read or write a tensor of shape {} on cuda; copy it with "
        "to(Device::cpu)",
        shape_);
  }
  if (dtype != dtype_) fail("Tensor: the data is {}, not {}; convert it with to()", dtype_, dtype);
}

void Tensor::check_single() const {
  if (numel() != 1) fail("item: the shape {} has {} elements, not one", shape_, numel());
}

std::byte* Tensor::mutable_bytes() {
  if (!is_writable()) *this = clone();
  if (device_ == Device::cuda) detail::cuda::await_other_ranks(*this);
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
  if (is_complex(dtype_)) {
    if (!is_complex(dtype))
      fail("to: {} cannot hold {}; take real() or abs() first", dtype, dtype_);
    return view_as_real().to(real_type(dtype)).view_as_complex();
  }
  if (is_complex(dtype)) {
    Shape paired = shape_;
    paired.push_back(2);
    const Tensor pairs = zeros(paired, real_type(dtype), device_);
    if (const auto* run = kernels(pairs)) run->copy(*this, pairs.narrow(-1, 0, 1).reshape(shape_));
    return pairs.view_as_complex();
  }
  Tensor converted = empty(shape_, dtype, device_);
  if (const auto* run = kernels(converted)) run->copy(*this, converted);
  return converted;
}

Tensor Tensor::to(Device device) const {
  if (device == device_ || !defined()) return *this;
  check_has_values();
  if (device == Device::meta) return empty(shape_, dtype_, device);
  return device == Device::cuda ? detail::cuda::upload(*this) : detail::cuda::download(*this);
}

void Tensor::write(const Selection& selection, const Tensor& source) & {
  detail::check_selection("write", selection, shape_);
  if (source.shape() != shape_of(selection) || source.dtype() != dtype_) {
    fail("write: the selection takes {}{}, but the source is {}{}", dtype_, shape_of(selection),
         source.dtype(), source.shape());
  }
  if (device_ != Device::meta) source.check_has_values();
  // Held first, so that a source that is this very tensor makes it unshare.
  const detail::Region from(source.to(device_));
  mutable_bytes();
  detail::copy_region(from, detail::Region(*this, selection));
}

bool identical(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined()) return a.defined() == b.defined();
  if (a.dtype() != b.dtype() || a.shape() != b.shape() || a.device() != b.device()) return false;
  if (a.device() == Device::meta) return true;
  const auto dense = [](const Tensor& x) { return x.to(Device::cpu).contiguous(); };
  return a.numel() == 0 || std::memcmp(dense(a).bytes(), dense(b).bytes(), a.nbytes()) == 0;
}

}  // namespace tessera
