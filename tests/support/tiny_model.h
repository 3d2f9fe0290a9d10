#pragma once

#include "tessera/nn/layers.h"
#include "tessera/nn/parallelize.h"

namespace tessera::testing {

/// A small model with a list, a layer without a bias and a tied weight.
struct TinyModel : nn::Module {
  TinyModel() : embedding(7, 3), head(3, 7, {.bias = false, .tied_weight = embedding.weight}) {
    layers.emplace_back(3, 5);
    layers.emplace_back(5, 3);
    add("body.embedding", embedding);
    add("body.layers", layers);
    add("head", head);
  }

  static nn::Plan plan() {
    return {{"body.embedding", nn::RowWise{}},
            {"body.layers.0", nn::ColumnWise{}},
            {"*.*.1", nn::RowWise{}},
            {"head", nn::ColumnWise{}}};
  }

  DTensor operator()(const DTensor& tokens) const {
    return head(layers[1](layers[0](embedding(tokens))));
  }

  nn::Embedding embedding;
  nn::ModuleList<nn::Linear> layers;
  nn::Linear head;
};

}  // namespace tessera::testing
