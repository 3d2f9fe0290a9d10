#include "tessera/autograd/custom.h"

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/recorded_op.h"
#include "tessera/dtensor/grad_mode.h"

namespace tessera {
namespace {

using detail::PlainAttributes;
using Parts = OpDefinition<PlainAttributes>::Parts;

decltype(Parts::gradient) with_everything_saved(CustomGradient gradient) {
  if (!gradient) return {};
  return [gradient = std::move(gradient)](const OpBackward& backward, const PlainAttributes& a) {
    CustomBackward context{backward.plain(), {}, {}, a.values};
    for (int i = 0; i < backward.operands(); ++i) context.operands.push_back(backward.operand(i));
    for (int i = 0; i < std::ssize(context.grads); ++i)
      context.results.push_back(backward.result(i));
    return gradient(context);
  };
}

Parts parts_of(CustomOp::Definition definition) {
  Parts parts{.name = definition.name,
              .rule = definition.rule,
              .gradient = with_everything_saved(std::move(definition.gradient))};
  if (definition.kernel) {
    parts.kernel = [kernel = std::move(definition.kernel)](const Call& call,
                                                           const PlainAttributes& a) -> OpShards {
      return kernel(call, a.values);
    };
  }
  return parts;
}

}  // namespace

std::vector<DTensor> custom_function(
    std::string_view name, const std::vector<DTensor>& operands,
    const std::function<std::vector<DTensor>(const std::vector<DTensor>&)>& forward,
    CustomGradient gradient) {
  std::vector<DTensor> results;
  {
    const NoGrad scope;
    // Detached, since the function may return an operand itself.
    for (const DTensor& result : forward(operands)) results.push_back(result.detach());
  }
  if (!should_record(operands)) return results;
  // The gradient may hold tensors from the forward call, which have no history.
  const detail::BuiltIn<PlainAttributes> op({.name = name,
                                             .gradient = with_everything_saved(std::move(gradient)),
                                             .once_differentiable = true});
  const PlainAttributes none;
  detail::RecordedOp::record(op.erased(), &none, operands, results, nullptr);
  return results;
}

CustomOp::CustomOp(Definition definition) : op_(parts_of(std::move(definition))) {}

std::vector<DTensor> CustomOp::apply(const std::vector<DTensor>& operands,
                                     const Attributes& attributes) const {
  return op_.apply(operands, {attributes});
}

}  // namespace tessera
