#pragma once

// Tensors to and from NumPy, PyTorch, JAX and others, without copying. It takes DLPack 0.6 or
// later.

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <dlpack/dlpack.h>

#include "tessera/base/error.h"
#include "tessera/tensor/cuda.h"
#include "tessera/tensor/tensor.h"

namespace tessera {
namespace detail {

namespace cuda {
/// `release`, after a wait for all work on the calling rank's GPU.
std::function<void()> after_queued_work(const std::function<void()>& release);
}  // namespace cuda

inline DLDataType dlpack_type(DType dtype) {
  // kDLBool, which older headers lack.
  constexpr int kBool = 6;
  const DTypeTraits& traits = traits_of(dtype);
  const int code = traits.kind == DTypeKind::boolean ? kBool
                   : dtype == DType::bfloat16        ? int{kDLBfloat}
                   : is_floating(dtype)              ? int{kDLFloat}
                   : is_complex(dtype)               ? int{kDLComplex}
                   : traits.is_signed                ? int{kDLInt}
                                                     : int{kDLUInt};
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * item_size(dtype)), 1};
}

inline DType dtype_of_dlpack(DLDataType type) {
  for (const DTypeTraits& traits : kDTypeTraits) {
    const DLDataType own = dlpack_type(traits.dtype);
    if (own.code == type.code && own.bits == type.bits && own.lanes == type.lanes) {
      return traits.dtype;
    }
  }
  throw Error("from_dlpack: there is no dtype of code " + std::to_string(type.code) + ", " +
              std::to_string(type.bits) + " bits and " + std::to_string(type.lanes) +
              " lanes; convert it to bool, uint8, int32, int64, a float of 16 to 64 bits, or a "
              "complex of 64 or 128");
}

inline Device device_of_dlpack(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu;
  if (device.device_type == kDLCUDA && device.device_id == tessera::cuda::current_device()) {
    return Device::cuda;
  }
  throw Error("from_dlpack: the data is on device " + std::to_string(device.device_id) +
              " of type " + std::to_string(device.device_type) +
              "; move it to the CPU or to this rank's GPU");
}

template <class Managed>
Managed* export_dlpack(Tensor x) {
  if (!x.defined() || x.device() == Device::meta) {
    throw Error("to_dlpack: the tensor is undefined or on meta, and has no data");
  }
  // Not every consumer takes a negative stride.
  if (std::any_of(x.strides().begin(), x.strides().end(), [](int64_t step) { return step < 0; })) {
    x = x.clone();
  }
  // The consumer works on streams of its own.
  const bool on_gpu = x.device() == Device::cuda;
  if (on_gpu) tessera::cuda::synchronize();
  const DLDevice device = {on_gpu ? kDLCUDA : kDLCPU, on_gpu ? tessera::cuda::current_device() : 0};
  struct Export {
    Tensor tensor;
    /// The consumer's kernels may still be queued when it lets go, and the memory is reused at
    /// once.
    std::function<void()> wait_for_consumer;
    Shape shape = tensor.shape();
    Shape strides = tensor.strides();
    Managed managed = {};
  };
  auto* made = new Export{std::move(x), on_gpu ? cuda::after_queued_work({}) : [] {}};
  const Tensor& kept = made->tensor;
  // The standard asks for a null pointer where there are no elements.
  made->managed.dl_tensor = {kept.numel() == 0 ? nullptr : const_cast<std::byte*>(kept.bytes()),
                             device,
                             kept.ndim(),
                             dlpack_type(kept.dtype()),
                             made->shape.data(),
                             made->strides.data(),
                             0};
  made->managed.manager_ctx = made;
  made->managed.deleter = [](Managed* self) {
    const std::unique_ptr<Export> ended(static_cast<Export*>(self->manager_ctx));
    ended->wait_for_consumer();
  };
  return &made->managed;
}

template <class Managed>
Tensor import_dlpack(Managed* managed) {
  if (managed == nullptr) throw Error("from_dlpack: the pointer is null");
  const DLTensor& from = managed->dl_tensor;
  if (from.ndim < 0 || (from.ndim > 0 && from.shape == nullptr)) {
    throw Error("from_dlpack: it has " + std::to_string(from.ndim) + " dims, or no shape");
  }
  const Shape shape = std::vector<int64_t>(from.shape, from.shape + from.ndim);
  check_shape("from_dlpack", shape);
  const Shape strides = from.strides != nullptr
                            ? Shape(std::vector<int64_t>(from.strides, from.strides + from.ndim))
                            : row_major_strides(shape);
  const auto* data = static_cast<const std::byte*>(from.data);
  return Tensor::from_blob(data != nullptr ? data + from.byte_offset : data, shape, strides,
                           dtype_of_dlpack(from.dtype), device_of_dlpack(from.device), [managed] {
                             if (managed->deleter != nullptr) managed->deleter(managed);
                           });
}

}  // namespace detail

/// The data of `x` as it is now, for the consumer to read and then to release by the deleter. It
/// must not write to it, since other tensors may share it.
inline DLManagedTensor* to_dlpack(const Tensor& x) {
  return detail::export_dlpack<DLManagedTensor>(x);
}

/// The same for a consumer that writes. `x` gives up its data, which is copied only if it is shared
/// or not contiguous.
inline DLManagedTensor* to_writable_dlpack(Tensor&& x) {
  if (x.defined()) x.mutable_bytes();
  return detail::export_dlpack<DLManagedTensor>(std::exchange(x, {}));
}

/// A tensor on the producer's memory, which must be ready and must not change while it is in use.
/// Writing to the tensor copies it first. It calls the deleter when done, but not if it throws.
inline Tensor from_dlpack(DLManagedTensor* managed) { return detail::import_dlpack(managed); }

#ifdef DLPACK_MAJOR_VERSION
/// From DLPack 1.0 on, an export can say that it is read-only.
inline DLManagedTensorVersioned* to_versioned_dlpack(const Tensor& x) {
  auto* managed = detail::export_dlpack<DLManagedTensorVersioned>(x);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  return managed;
}

/// As the standard demands, it calls the deleter before it refuses another major version.
inline Tensor from_dlpack(DLManagedTensorVersioned* managed) {
  if (managed != nullptr && managed->version.major != DLPACK_MAJOR_VERSION) {
    const std::string given = std::to_string(managed->version.major);
    const std::string own = std::to_string(DLPACK_MAJOR_VERSION);
    if (managed->deleter != nullptr) managed->deleter(managed);
    throw Error("from_dlpack: it is of version " + given + ", and this program's header of " + own +
                "; it has been released, so ask the producer for version " + own);
  }
  return detail::import_dlpack(managed);
}
#endif

}  // namespace tessera
