#pragma once

#include <functional>
#include <vector>

#include "tessera/dtensor/dtensor.h"
#include "tessera/dtensor/grad_mode.h"

namespace tessera {

struct BackwardOptions {
  /// The gradient of the output. It may be left out for an output of one element.
  DTensor grad = {};
  /// Keeps the saved tensors for another pass, where they are otherwise freed on the way.
  bool retain_graph = false;
  /// Without it the leaves' gradients stay as they arrive, often as pending sums, for a later pass
  /// to add to and reduce once. A fully sharded parameter's gradient is then whole on every rank.
  bool reduce_gradients = true;
  /// For `grad`: the gradients get a history, so that they can be differentiated. It implies
  /// `retain_graph`.
  bool create_graph = false;
};

/// Adds the gradient of `output` to each leaf that it was computed from.
void backward(const DTensor& output, const BackwardOptions& options = {});

/// Carries out the reductions that were put off for these leaves. Optimizers and clipping call it.
void reduce_gradients(const std::vector<DTensor>& leaves);

/// The gradients of `output` by `inputs`, each laid out like its input. No leaf changes, and only
/// what leads to the inputs runs.
std::vector<DTensor> grad(const DTensor& output, const std::vector<DTensor>& inputs,
                          const BackwardOptions& options = {});

/// Is given the whole gradient of a tensor, cut like that tensor, and returns another in its place
/// or an undefined one.
using GradientHook = std::function<DTensor(const DTensor&)>;
/// A hook must not hold `x`, or neither is ever freed.
void register_hook(const DTensor& x, GradientHook hook);

}  // namespace tessera
