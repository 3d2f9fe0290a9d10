#pragma once

#include <vector>

#include "tessera/tensor/tensor.h"

namespace tessera {

/// One tensor for each rank, to look at them all in one place.
class LocalTensor {
 public:
  explicit LocalTensor(std::vector<Tensor> by_rank) : by_rank_(std::move(by_rank)) {}

  int size() const { return static_cast<int>(by_rank_.size()); }
  const Tensor& operator[](int rank) const;
  auto begin() const { return by_rank_.begin(); }
  auto end() const { return by_rank_.end(); }

  /// The tensor that all ranks hold, bit for bit, or an error that shows where two differ.
  Tensor reconcile() const;

 private:
  std::vector<Tensor> by_rank_;
};

/// A line for each rank.
std::string to_string(const LocalTensor& tensors);
std::ostream& operator<<(std::ostream& out, const LocalTensor& tensors);

}  // namespace tessera
