#pragma once

#include <functional>
#include <memory>

#include "tessera/dtensor/detail/tensor_state.h"

namespace tessera::detail {

/// A rank's state while it records or walks a graph.
struct Recording {
  /// If set, it is asked for a recipe for each tensor that is saved, and may give none.
  std::function<std::shared_ptr<const Recipe>(const DTensor&)> saver;
  bool in_backward = false;
};

/// If `x` can be made again, then so can its view or cast `y`, by `replay`.
template <class Replay>
void inherit_recipe(const DTensor& y, const DTensor& x, Replay replay) {
  if (const std::shared_ptr<const Recipe>& source = state_of(x).recipe) {
    state_of(y).recipe =
        std::make_shared<const Recipe>([source, replay] { return replay((*source)()); });
  }
}

}  // namespace tessera::detail
