#include "tessera/ops/tensor_literals.h"

#include "tessera/ops/detail/making.h"

namespace tessera::tensor_literals {
namespace {

using namespace detail;

struct WrittenValues {
  /// On the host.
  Tensor values;

  void describe(AttributeWriter& writer) const { writer.for_rule("dtype", values.dtype()); }
};

const BuiltIn<WrittenValues> kLiteral({
    .name = "tensor",
    .rule = factory_rule,
    .kernel =
        [](const Call& call, const WrittenValues& a) {
          if (call.device() == Device::meta) return call.empty();
          Selection held;
          for (int dim = 0; dim < a.values.ndim(); ++dim) held.push_back(call.indices(dim));
          return a.values.select(held).compact().to(call.device());
        },
});

/// In float64 if there is a float among them, and else in int64.
Tensor host_tensor(const Literal& literal, bool has_floats) {
  Tensor values = Tensor::empty(literal.shape(), has_floats ? DType::float64 : DType::int64);
  if (has_floats) {
    std::ranges::transform(literal.numbers(), values.mutable_data<double>(), &Scalar::real);
  } else {
    std::ranges::transform(literal.numbers(), values.mutable_data<int64_t>(), &Scalar::integer);
  }
  return values;
}

}  // namespace

void Literal::append(const Literal& item) {
  const int64_t position = shape_[0]++;
  if (position == 0) shape_.append(item.shape_);
  const Shape first = shape_.slice(1, shape_.size());
  if (item.shape_ != first) {
    fail(
        "tensor: in one list, item 0 has the shape {} and item {} has {}; give all items the same "
        "lengths",
        first, position, item.shape_);
  }
  numbers_.insert(numbers_.end(), item.numbers_.begin(), item.numbers_.end());
}

DTensor tensor(const Literal& values, const DeviceMesh& mesh, const Placements& placements,
               const TensorOptions& options) {
  DType widest = values.numbers().empty() ? DType::float64 : DType::boolean;
  for (const Scalar& number : values.numbers()) widest = promote_types(widest, number.dtype());
  const DType dtype = options.dtype.value_or(is_floating(widest) ? DType::float32 : widest);
  for (const Scalar& number : values.numbers()) require_fits("tensor", number, dtype);
  const WrittenValues written{host_tensor(values, is_floating(widest)).to(dtype)};
  return make_placed("tensor", values.shape(), mesh, placements,
                     [&](const DTensor& model) { return kLiteral({model}, written); });
}

}  // namespace tessera::tensor_literals
