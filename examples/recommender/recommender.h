#pragma once

#include "tessera/tessera.h"

namespace tessera::examples {

/// Scores whether a user will click an item, from the items seen before. Its tables get gradients
/// only for the rows that a step uses.
struct Recommender : nn::Module {
  Recommender(int64_t items, int64_t width)
      : history(items, width, {.sparse = true, .initializer = nn::normal(0.1)}),
        item(items, width, {.initializer = nn::normal(0.1), .sparse = true}),
        score(width, 1) {
    add("history", history);
    add("item", item);
    add("score", score);
  }

  /// `seen` has the users' histories one after another, and `offsets` says where each starts.
  DTensor operator()(const DTensor& seen, const DTensor& offsets, const DTensor& offered) const {
    return score(history(seen, offsets) * item(offered)).squeeze(1);
  }

  nn::EmbeddingBag history;
  nn::Embedding item;
  nn::Linear score;
};

}  // namespace tessera::examples
