#pragma once

#include <functional>
#include <memory>

#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/op_definition.h"

namespace tessera::detail {

class Capture;

/// How to make a tensor again, in place of keeping its data.
struct Recipe {
  std::function<DTensor()> make;
  /// If there is one, it is set when an op saves the recipe.
  std::shared_ptr<bool> was_saved = {};
  /// If there is one, `make` remembers the tensor in it, and makes nothing once it is defined.
  std::shared_ptr<DTensor> made = {};
};

/// The number of an in-place write, above that of every earlier one on any thread.
int64_t next_write();

/// The rows of a batch that a micro-batch has. Random numbers are drawn at their indices.
struct BatchRows {
  int64_t first = 0;
  /// Zero outside a micro-batch.
  int64_t count = 0;
};

/// A rank's state while it records or walks a graph.
struct Recording {
  /// If set, it is asked for a recipe for each tensor that is saved, and may give none.
  std::function<std::shared_ptr<const Recipe>(const DTensor&)> saver;
  /// If set, it gives each op's shards, and may call `kernel` for them. Products and attention are
  /// costly.
  std::function<OpShards(const Call& call, bool is_costly, const std::function<OpShards()>& kernel)>
      kernel_runner;
  Capture* capture = nullptr;
  BatchRows rows;
  bool in_backward = false;
  /// Whether a function is being run again by `recompute`.
  bool recomputes = false;
  /// Whether its first run was captured. The second is not, but must save the same tensors.
  bool recomputes_captured = false;
  /// Whether a plan has steered the op under way, whose steps are then left to the engine.
  bool is_in_steered_op = false;
  /// Whether a search is listing the ops of a step, and so refuses what a capture refuses.
  bool lists_ops = false;
  /// Whether the gradient function under way has read a tensor without its history.
  bool has_read_raw = false;
  /// While a function is recomputed: the writes since its first run, which it must not see.
  Run forbidden_writes;

  bool steers() const { return !is_in_steered_op && (!in_backward || recomputes); }

  void check_unchanged(std::string_view op, const TensorState& state) const {
    if (state.version >= forbidden_writes.begin && state.version < forbidden_writes.end) {
      refuse_changed(op, state);
    }
  }
  [[noreturn]] static void refuse_changed(std::string_view op, const TensorState& state);
};

}  // namespace tessera::detail
