#pragma once

#include <functional>
#include <memory>

#include "tessera/dtensor/detail/tensor_state.h"

namespace tessera::detail {

/// How to make a tensor again, in place of keeping its data.
struct Recipe {
  std::function<DTensor()> make;
  /// If there is one, it is set when an op saves the recipe.
  std::shared_ptr<bool> was_saved = {};
};

/// A rank's state while it records or walks a graph.
struct Recording {
  /// If set, it is asked for a recipe for each tensor that is saved, and may give none.
  std::function<std::shared_ptr<const Recipe>(const DTensor&)> saver;
  bool in_backward = false;
  /// The number of the last in-place write.
  int64_t writes = 0;
  /// While a function is recomputed: the writes since its first run, which it must not see.
  Run forbidden_writes;

  void check_unchanged(std::string_view op, const TensorState& state) const {
    if (state.version >= forbidden_writes.begin && state.version < forbidden_writes.end) {
      refuse_changed(op, state);
    }
  }
  [[noreturn]] static void refuse_changed(std::string_view op, const TensorState& state);
};

/// If `x` can be made again, then so can its view or cast `y`, by `replay`.
template <class Replay>
void inherit_recipe(const DTensor& y, const DTensor& x, Replay replay) {
  if (const std::shared_ptr<const Recipe>& source = state_of(x).recipe) {
    state_of(y).recipe = std::make_shared<const Recipe>(
        Recipe{[source, replay] { return replay(source->make()); }, source->was_saved});
  }
}

}  // namespace tessera::detail
