#pragma once

#include "tessera/nn/module.h"

namespace tessera::detail {

/// While it lives, the model is not in training.
class Evaluating {
 public:
  explicit Evaluating(const nn::Module& model) : model_(model), was_training_(model.is_training()) {
    model.eval();
  }
  Evaluating(const Evaluating&) = delete;
  Evaluating& operator=(const Evaluating&) = delete;
  ~Evaluating() { model_.train(was_training_); }

 private:
  const nn::Module& model_;
  bool was_training_;
};

}  // namespace tessera::detail
