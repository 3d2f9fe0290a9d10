#pragma once

#include <initializer_list>
#include <type_traits>
#include <vector>

#include "tessera/ops/arguments.h"

// Many programs have a `tensor` of their own, so this one must be asked for:
//
//   using tessera::tensor_literals::tensor;
//   DTensor x = tensor({{1.0, 2.0}, {3.0, 4.0}}, mesh, {Shard(0)});
namespace tessera::tensor_literals {

/// A number, or a list of literals that all have one shape.
class Literal {
 public:
  template <class T>
    requires std::is_arithmetic_v<T>
  Literal(T number) : numbers_(1, Scalar(number)) {}
  Literal(std::initializer_list<Literal> items) : shape_{0} {
    for (const Literal& item : items) append(item);
  }
  template <class T>
  Literal(const std::vector<T>& items) : shape_{0} {
    for (const T& item : items) append(item);
  }

  const Shape& shape() const { return shape_; }
  /// In row-major order.
  const std::vector<Scalar>& numbers() const { return numbers_; }

 private:
  void append(const Literal& item);

  Shape shape_;
  std::vector<Scalar> numbers_;
};

/// The dtype is by default float32 if any number is a float, else int64, or bool if all are. All
/// ranks must give the same values, and each keeps its own shard.
DTensor tensor(const Literal& values, const DeviceMesh& mesh, const Placements& placements = {},
               const TensorOptions& options = {});

}  // namespace tessera::tensor_literals
