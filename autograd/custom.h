#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "tessera/dtensor/op.h"

namespace tessera {

/// What the gradient function of a user's op or function is given.
struct CustomBackward : Backward {
  /// As they were in the forward call, without their histories.
  std::vector<DTensor> operands;
  std::vector<DTensor> results;
  Attributes attributes;
};
using CustomGradient = std::function<Gradients(const CustomBackward&)>;

/// Runs `forward` without recording, and gives its results `gradient` in place of their own.
/// `name` must outlive them.
std::vector<DTensor> custom_function(
    std::string_view name, const std::vector<DTensor>& operands,
    const std::function<std::vector<DTensor>(const std::vector<DTensor>&)>& forward,
    CustomGradient gradient);

/// A user's op, which runs on every layout as a built-in does. Define each once, with static
/// lifetime.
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
  Definition definition_;
  Op op_;
};

}  // namespace tessera
