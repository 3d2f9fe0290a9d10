#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>
#include <vector>

#include "tessera/base/dtype.h"
#include "tessera/base/handle.h"
#include "tessera/base/runs.h"
#include "tessera/base/scalar.h"
#include "tessera/base/shape.h"
#include "tessera/tensor/device.h"
#include "tessera/tensor/memory.h"

namespace tessera {

class Tensor;
namespace detail {
/// Any view that starts at the first element of `x`. The caller keeps it inside the storage.
Tensor strided_view(const Tensor& x, const Shape& shape, const Shape& strides);
}  // namespace detail

/// One device's data, without gradients. A tensor is a value: copies and views share storage until
/// one of them is written to.
class Tensor {
 public:
  /// An undefined tensor, which stands for an absent one.
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  ~Tensor() = default;
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  /// Assigning to a view or another temporary would change nothing, so it does not compile.
  template <class T = Tensor>
  void operator=(
      T&& /*value*/) && {  // NOLINT(*-unconventional-assign-operator,*-assignment-signature)
    static_assert(detail::kNever<T>,
                  "this Tensor is a temporary, so assigning to it would change nothing; write a "
                  "part with write(), or a shard with from_local and copy_");
  }
  /// A contiguous tensor at the start of `storage`, which is large enough.
  Tensor(detail::Storage storage, const Shape& shape, DType dtype);

  /// A tensor whose elements are not yet set.
  static Tensor empty(const Shape& shape, DType dtype = DType::float32,
                      Device device = Device::cpu);
  static Tensor full(const Shape& shape, Scalar value, DType dtype = DType::float32,
                     Device device = Device::cpu);
  static Tensor zeros(const Shape& shape, DType dtype = DType::float32,
                      Device device = Device::cpu) {
    return full(shape, 0, dtype, device);
  }
  static Tensor ones(const Shape& shape, DType dtype = DType::float32,
                     Device device = Device::cpu) {
    return full(shape, 1, dtype, device);
  }
  /// A copy of `values`, which are in row-major order.
  template <class T>
  static Tensor from(const std::vector<T>& values, const Shape& shape) {
    Tensor made = for_values(static_cast<int64_t>(values.size()), shape, dtype_of<T>());
    std::copy(values.begin(), values.end(), made.mutable_data<T>());
    return made;
  }
  template <class T>
  static Tensor from(const std::vector<T>& values) {
    return from(values, {static_cast<int64_t>(values.size())});
  }
  /// A view of memory that someone else owns and leaves unchanged. Tessera never writes to it: a
  /// write makes a copy first. `release` is called once, when the last view is gone and the device
  /// has done with the data. It is not called if this function throws.
  static Tensor from_blob(const void* data, const Shape& shape, const Shape& strides, DType dtype,
                          Device device, std::function<void()> release);

  bool defined() const { return static_cast<bool>(storage_); }
  const Shape& shape() const { return shape_; }
  /// In elements.
  const Shape& strides() const { return strides_; }
  int ndim() const { return shape_.size(); }
  int64_t size(int dim) const { return shape_[detail::wrap_dim("size", dim, ndim())]; }
  int64_t numel() const { return tessera::numel(shape_); }
  int64_t nbytes() const { return numel() * item_size(dtype_); }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  bool is_contiguous() const;
  /// Whether `mutable_data` would leave the data where it is.
  bool is_writable() const { return storage_.unique() && is_contiguous(); }

  const detail::Storage& storage() const { return storage_; }
  /// The first element; the others follow `strides()`. Null on `meta`, and the GPU's address on
  /// `cuda`.
  const std::byte* bytes() const { return data_; }
  /// For the host to read, so only on `cpu`.
  template <class T>
  const T* data() const {
    check_access(dtype_of<T>());
    return reinterpret_cast<const T*>(data_);
  }
  /// Makes the data contiguous and this tensor's own. Write before the tensor is next copied.
  std::byte* mutable_bytes();
  template <class T>
  T* mutable_data() {
    check_access(dtype_of<T>());
    return reinterpret_cast<T*>(mutable_bytes());
  }

  /// The elements in row-major order, converted to `T`. Like `item`, it waits for the device.
  template <class T>
  std::vector<T> to_vector() const {
    const Tensor flat = host_values(dtype_of<T>());
    return std::vector<T>(flat.data<T>(), flat.data<T>() + numel());
  }
  /// The only element, converted to `T`.
  template <class T>
  T item() const {
    check_single();
    return *host_values(dtype_of<T>()).template data<T>();
  }

  /// A view where the strides allow it, else a copy. One extent may be -1.
  Tensor reshape(const Shape& shape) const;
  Tensor permute(const Dims& order) const;
  Tensor transpose(int dim0, int dim1) const;
  /// The `count` indices start, start + step, ... along `dim`.
  Tensor narrow(int dim, int64_t start, int64_t count, int64_t step = 1) const;
  /// Broadcasts to `shape` without copying.
  Tensor expand(const Shape& shape) const;
  /// The selected elements: a view if each dim has one run, else a copy.
  Tensor select(const Selection& selection) const;

  /// A complex tensor as pairs of reals along one more dim; and the reverse, which copies unless
  /// the pairs lie as complex numbers do.
  Tensor view_as_real() const;
  Tensor view_as_complex() const;

  Tensor contiguous() const { return is_contiguous() ? *this : clone(); }
  /// A contiguous copy in storage of its own.
  Tensor clone() const;
  /// This tensor if it keeps alive no more than its own elements, else a clone.
  Tensor compact() const {
    return is_contiguous() && storage_.bytes() == nbytes() ? *this : clone();
  }
  /// It refuses to drop an imaginary part.
  Tensor to(DType dtype) const;
  Tensor to(Device device) const;

  /// Overwrites the selected elements with `source`, which has the selection's shape and may lie
  /// on another device.
  void write(const Selection& selection, const Tensor& source) &;

 private:
  friend Tensor detail::strided_view(const Tensor& x, const Shape& shape, const Shape& strides);

  static Tensor for_values(int64_t count, const Shape& shape, DType dtype);
  Tensor host_values(DType dtype) const;
  void check_has_values() const;
  void check_access(DType dtype) const;
  void check_single() const;

  detail::Storage storage_;
  std::byte* data_ = nullptr;
  Shape shape_;
  Shape strides_;
  DType dtype_ = DType::float32;
  Device device_ = Device::cpu;
};

/// Whether dtype, shape and every bit of the data are the same.
bool identical(const Tensor& a, const Tensor& b);

/// Nested lists of the values; the middle of a large tensor is left out.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace tessera
