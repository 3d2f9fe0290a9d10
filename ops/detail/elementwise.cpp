#include "tessera/ops/detail/elementwise.h"

namespace tessera::detail {
namespace {

const MapDefinition kScaledExpDifference("scaled_exp_difference", MapOp::scaled_exp_difference,
                                         elementwise_rule);

DType dtype_of_shard(const DTensor& x) { return state_of(x).shard.dtype(); }

int kind_of(DType dtype) { return dtype == DType::boolean ? 0 : is_floating(dtype) ? 2 : 1; }

void run(MapOp kernel, DType common, const Call& call, int arity, const Tensor& out) {
  const Tensor* inputs[3] = {};
  for (int i = 0; i < arity; ++i) inputs[i] = &call[i];
  if (const auto* device = kernels(out)) {
    device->map(kernel, compute_type(common), {inputs, inputs + arity}, out);
  }
}

const DTensor& as_tensor(std::string_view op, const TensorOrScalar& argument, const DTensor* nearby,
                         DTensor& number) {
  if (const DTensor* tensor = argument.tensor()) {
    if (!tensor->defined()) fail("{}: an operand is undefined", op);
    return *tensor;
  }
  if (nearby == nullptr || !nearby->defined()) {
    fail("{}: at least one operand must be a defined tensor", op);
  }
  return number = scalar_tensor(argument.scalar(), nearby->mesh());
}

}  // namespace

Rule elementwise_rule(const Signature& call) {
  Shape shape;
  for (const Shape& own : call.shapes) shape = broadcast_shapes(call.op, shape, own);
  Rule rule;
  const Rule::Term term = rule.free(shape);
  for (const Shape& own : call.shapes) rule.operand(rule.broadcast(term, own));
  if (call.attributes[1] != 0) rule.updates(0);
  return rule.result(term, attribute_as<DType>(call, 0));
}

Rule rising_rule(const Signature& call) {
  return elementwise_rule(call).commutes_with(ReduceOp::max, {0}).commutes_with(ReduceOp::min, {0});
}

DTensor map(const MapDefinition& definition, const Operands& operands, DType common, DType result) {
  const Call call(definition.op, operands, {attribute(result), 0});
  Tensor out = call.empty();
  run(definition.kernel, common, call, operands.size(), out);
  return call.wrap(std::move(out));
}

void map_in_place(const MapDefinition& definition, DTensor& x, const DTensor& other, DType common) {
  const Call call(definition.op, {x, other}, {attribute(x.dtype()), 1});
  const Tensor& own = state_of(x).shard;
  const Tensor out = &call[0] == &own && own.is_writable() ? own : call.empty();
  run(definition.kernel, common, call, 2, out);
  assign(x, call.wrap(out));
}

DType result_type(std::initializer_list<TensorOrScalar> arguments) {
  std::optional<DType> by_priority[3];
  for (const TensorOrScalar& argument : arguments) {
    const DTensor* tensor = argument.tensor();
    DType dtype = tensor ? tensor->dtype() : argument.scalar().dtype();
    if (!tensor && is_floating(dtype)) dtype = DType::float32;
    std::optional<DType>& slot = by_priority[!tensor ? 2 : tensor->ndim() == 0 ? 1 : 0];
    slot = promote_types(slot.value_or(dtype), dtype);
  }
  DType result = DType::boolean;
  for (const std::optional<DType>& dtype : by_priority) {
    if (dtype && kind_of(*dtype) > kind_of(result)) result = *dtype;
  }
  return result;
}

DTensor scalar_tensor(Scalar value, const DeviceMesh& mesh) {
  return wrap(Tensor::full({}, value, value.dtype(), shard_device(mesh)), mesh,
              grid_of(mesh).scalar_layout);
}

Pair::Pair(std::string_view op, const TensorOrScalar& first, const TensorOrScalar& second,
           const DTensor* nearby)
    : a(as_tensor(op, first, second.tensor() ? second.tensor() : nearby, numbers_[0])),
      b(as_tensor(op, second, &a, numbers_[1])),
      dtype(first.tensor() && second.tensor() && dtype_of_shard(a) == dtype_of_shard(b)
                ? dtype_of_shard(a)
                : result_type({first, second})) {}

DTensor scaled_exp_difference(const DTensor& a, const DTensor& b, const TensorOrScalar& c,
                              DType dtype) {
  const Pair last(kScaledExpDifference.op.name(), b, c);
  return map(kScaledExpDifference, {a, b, last.b}, dtype);
}

}  // namespace tessera::detail
