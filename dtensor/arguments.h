#pragma once

// Types of arguments that ops and the methods of `DTensor` share.

#include <initializer_list>
#include <type_traits>

#include "tessera/base/scalar.h"
#include "tessera/base/shape.h"

namespace tessera {

class DTensor;

/// An argument that may be a tensor or a plain number. It refers to the tensor, so do not keep it.
class TensorOrScalar {
 public:
  TensorOrScalar(const DTensor& tensor) : tensor_(&tensor) {}
  TensorOrScalar(Scalar scalar) : scalar_(scalar) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  TensorOrScalar(T value) : scalar_(value) {}

  /// Null for a number.
  const DTensor* tensor() const { return tensor_; }
  Scalar scalar() const { return scalar_; }

 private:
  const DTensor* tensor_ = nullptr;
  Scalar scalar_ = 0;
};

/// One dim, several, or with `{}` all of them.
struct DimList {
  DimList() = default;
  DimList(int dim) : dims{dim} {}
  DimList(std::initializer_list<int> list) : dims(list) {}
  DimList(Dims list) : dims(std::move(list)) {}

  Dims dims;
};

struct ReduceOptions {
  /// Reduced dims stay, with extent 1.
  bool keepdim = false;
};

namespace detail {

/// The compiler's message for x[i] += y or x[i].zero_() shows this name, and so the remedy.
struct a_temporary_cannot_change_use_index_put_ {  // NOLINT(readability-identifier-naming)
  template <class T>
  a_temporary_cannot_change_use_index_put_(const T& /*other*/) {}
};

/// C++ would convert these to an int, so PyTorch's x.std(false) would reduce dim 0.
template <class T>
concept NotADim = std::is_same_v<T, bool> || std::is_floating_point_v<T>;

}  // namespace detail

}  // namespace tessera
