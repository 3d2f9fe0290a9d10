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

/// The number of an in-place write, above that of every earlier one on any thread.
int64_t next_write();

/// A rank's state while it records or walks a graph.
struct Recording {
  /// If set, it is asked for a recipe for each tensor that is saved, and may give none.
  std::function<std::shared_ptr<const Recipe>(const DTensor&)> saver;
  bool in_backward = false;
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

/// The same for a view that `call` has made, which also shares the total that `x` remembers.
template <class Replay>
void inherit_as_view(const DTensor& y, const DTensor& x, const Call& call, Replay replay) {
  inherit_recipe(y, x, replay);
  const DTensor* total = state_of(x).reduced.defined() ? remembered_total(x) : nullptr;
  // A view that had to move data would communicate again, on just the ranks that remember.
  const bool stayed = &call[0] == &state_of(x).shard;
  if (total && stayed && y.layout().pending() == x.layout().pending()) {
    state_of(y).reduced = replay(*total);
  }
}

}  // namespace tessera::detail
