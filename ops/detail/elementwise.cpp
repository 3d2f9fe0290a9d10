#include "tessera/ops/detail/elementwise.h"

#include "tessera/ops/binary.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/unary.h"

namespace tessera::detail {
namespace {

const MapDefinition kScaledExpDifference(
    "scaled_exp_difference", MapOp::scaled_exp_difference, elementwise_rule,
    {{"y", [](At p) { return p.g * p.y; }},
     {"y", [](At p) { return -p.g * p.y; }},
     {"ab", [](At p) { return scaled_exp_difference(p.a, p.b, p.g, p.g.dtype()); }}});

DType dtype_of_shard(const DTensor& x) { return state_of(x).shard.dtype(); }

using Parts = OpDefinition<Pointwise>::Parts;

Parts with_kernel(std::string_view name, MapOp kernel, Op::RuleFunction rule) {
  const auto run = [kernel](const Call& call, const Pointwise& a) -> OpShards {
    OpShards shards =
        a.in_place && call.target().is_writable() ? OpShards(call[0]) : OpShards(call);
    const Tensor& out = shards[0];
    const Tensor* inputs[3] = {};
    const size_t arity = call.signature().dtypes.size();
    for (size_t i = 0; i < arity; ++i) inputs[i] = &call[static_cast<int>(i)];
    if (const auto* device = kernels(out)) {
      device->map(kernel, compute_type(a.common), {inputs, arity}, out);
    }
    return shards;
  };
  return {.name = name, .rule = rule, .kernel = run};
}

constexpr DTensor Point::*kOperands[] = {&Point::a, &Point::b, &Point::c};

Parts with_derivatives(Parts parts, std::vector<Derivative> derivatives) {
  if (derivatives.empty()) return parts;
  for (const Derivative& derivative : derivatives) {
    GradientUses& uses = parts.uses.emplace_back();
    for (const char letter : derivative.uses) {
      letter == 'y' ? uses.results.push_back(0) : uses.operands.push_back(letter - 'a');
    }
  }
  parts.gradient = [derivatives = std::move(derivatives)](const OpBackward& backward,
                                                          const Pointwise& /*attributes*/) {
    Gradients gradients(derivatives.size());
    Point point{backward.grad()};
    for (int i = 0; i < backward.operands(); ++i) {
      if (!backward.needs(i)) continue;
      for (const char letter : derivatives[i].uses) {
        DTensor& value = letter == 'y' ? point.y : point.*kOperands[letter - 'a'];
        if (!value.defined())
          value = letter == 'y' ? backward.result() : backward.operand(letter - 'a');
      }
      gradients[i] = derivatives[i].of(point);
    }
    return gradients;
  };
  return parts;
}

Parts with_composition(Parts parts, DTensor (*composition)(At)) {
  parts.composition = [composition](const Tensors& operands, const Pointwise& a) -> Tensors {
    Point point;
    for (size_t i = 0; i < operands.size(); ++i) {
      point.*kOperands[i] = as_type(operands[i], compute_type(a.common));
    }
    return {as_type(composition(point), a.result)};
  };
  return parts;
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
  const DeviceMesh& mesh = nearby->mesh();
  const Scalar value = argument.scalar();
  const Device device = shard_device(mesh) == Device::meta ? Device::meta : Device::cpu;
  return number = wrap(Tensor::full({}, value, value.dtype(), device), mesh,
                       grid_of(mesh).scalar_layout);
}

}  // namespace

Rule elementwise_rule(const Signature& call) {
  Rule rule;
  const Rule::Term term = rule.broadcast_operands(call);
  if (call.attributes[1] != 0) rule.updates(0);
  return rule.result(term, attribute_as<DType>(call, 0));
}

Rule rising_rule(const Signature& call) {
  return elementwise_rule(call).commutes_with(ReduceOp::max, {0}).commutes_with(ReduceOp::min, {0});
}

MapDefinition::MapDefinition(std::string_view name, MapOp kernel, Op::RuleFunction rule,
                             std::vector<Derivative> derivatives)
    : BuiltIn(with_derivatives(with_kernel(name, kernel, rule), std::move(derivatives))),
      kernel_(kernel) {}

MapDefinition::MapDefinition(std::string_view name, MapOp kernel, DTensor (*composition)(At))
    : BuiltIn(with_composition(with_kernel(name, kernel, elementwise_rule), composition)),
      kernel_(kernel) {}

constinit const Derivative kSame{"", [](At p) { return p.g; }};
constinit const Derivative kFlat{"", [](At p) { return zeros_like(p.g); }};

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
    if (!dtype || traits_of(*dtype).kind <= traits_of(result).kind) continue;
    result = is_complex(*dtype) && is_floating(result) ? promote_types(result, DType::complex64)
                                                       : *dtype;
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
  const Pair last(kScaledExpDifference.name(), b, c);
  return map(kScaledExpDifference, {a, b, last.b}, dtype);
}

}  // namespace tessera::detail
