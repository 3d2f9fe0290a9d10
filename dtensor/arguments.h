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

}  // namespace tessera
