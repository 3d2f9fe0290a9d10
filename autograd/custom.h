#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "tessera/dtensor/op.h"
#include "tessera/dtensor/op_definition.h"

namespace tessera {
namespace detail {
struct PlainAttributes {
  Attributes values = {};

  void describe(AttributeWriter& writer) const {
    if (!values.empty()) writer.for_rule("attributes", values);
  }
};
}  // namespace detail

/// What the gradient function of a user's op or function is given.
struct CustomBackward : Backward {
  /// As they were in the forward call, without their histories unless `create_graph` is set.
  std::vector<DTensor> operands;
  std::vector<DTensor> results;
  Attributes attributes;
};
using CustomGradient = std::function<Gradients(const CustomBackward&)>;

/// Runs `forward` without recording, and gives its results `gradient` in place of their own.
/// `name` must outlive them. That gradient cannot be differentiated again.
std::vector<DTensor> custom_function(
    std::string_view name, const std::vector<DTensor>& operands,
    const std::function<std::vector<DTensor>(const std::vector<DTensor>&)>& forward,
    CustomGradient gradient);

/// An `OpDefinition` whose attributes are a list of integers, and which saves all its operands and
/// results. Define each once, with static lifetime.
class CustomOp {
 public:
  struct Definition {
    std::string_view name;
    Op::RuleFunction rule;
    /// Makes this rank's shard of each result from `call[i]`. Those may be strided or empty, but
    /// always have data: on `meta` it is not called.
    std::function<std::vector<Tensor>(const Call& call, const Attributes& attributes)> kernel;
    /// Written in DTensor ops. Without one, a backward pass through the op is an error.
    CustomGradient gradient = {};
  };

  explicit CustomOp(Definition definition);

  /// All results, or the first.
  std::vector<DTensor> apply(const std::vector<DTensor>& operands,
                             const Attributes& attributes = {}) const;
  DTensor operator()(const std::vector<DTensor>& operands,
                     const Attributes& attributes = {}) const {
    return apply(operands, attributes)[0];
  }

 private:
  OpDefinition<detail::PlainAttributes> op_;
};

}  // namespace tessera
