// A reduction takes no memory that grows like its operand. Where the kernel cannot read the operand
// as it lies, or its wide result would be large, the work is done in pieces.

#include <algorithm>
#include <cstdlib>

#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail::local {
namespace {

class Reduction {
 public:
  Reduction(const Kernels& run, ReduceOp op, const Dims& dims, DType dtype, int64_t operand_bytes)
      : run_(run),
        op_(op),
        dims_(dims),
        dtype_(dtype),
        compute_(compute_type(dtype)),
        // Small pieces would be too little work for the threads, or for a GPU.
        piece_bytes_(std::clamp<int64_t>(operand_bytes / 8, 1 << 18, 1 << 24)) {}

  Tensor of(const Tensor& x, const Shape& kept) const {
    const bool is_direct = dtype_ == compute_ && !is_too_large_to_copy(x);
    if (is_direct || are_few(numel(kept))) return total(x).to(dtype_);
    Tensor out = Tensor::empty(kept, dtype_, x.device());
    write(x, out);
    return out;
  }

 private:
  /// The shape [outer, n, inner] of `x`, or none if a kept dim lies between reduced ones.
  Shape as_lines(const Tensor& x) const {
    Shape lines = {1, 1, 1};
    int place = 0;
    for (int dim = 0; dim < x.ndim(); ++dim) {
      if (x.shape()[dim] == 1) continue;
      if (dims_.contains(dim) && place == 2) return {};
      place = dims_.contains(dim) ? 1 : place == 0 ? 0 : 2;
      lines[place] *= x.shape()[dim];
    }
    return lines;
  }

  /// Numbers must become truth values before they meet, or 0.5 would count as false.
  DType read_as(const Tensor& x) const { return dtype_ == DType::boolean ? dtype_ : x.dtype(); }

  bool needs_copy(const Tensor& x) const {
    return !x.is_contiguous() || read_as(x) != x.dtype() || as_lines(x).empty();
  }

  bool is_too_large_to_copy(const Tensor& x) const {
    return x.nbytes() > piece_bytes_ && needs_copy(x);
  }

  bool are_few(int64_t results) const { return results * item_size(compute_) <= piece_bytes_ / 4; }

  /// Of the reduced or the kept dims, the one whose halves lie furthest apart in memory.
  int dim_to_halve(const Tensor& x, bool reduced) const {
    int found = -1;
    for (int dim = 0; dim < x.ndim(); ++dim) {
      if (x.shape()[dim] < 2 || dims_.contains(dim) != reduced) continue;
      if (found < 0 || std::abs(x.strides()[dim]) > std::abs(x.strides()[found])) found = dim;
    }
    return found;
  }

  static Tensor half_of(const Tensor& x, int dim, bool second) {
    const int64_t half = x.shape()[dim] / 2;
    return second ? x.narrow(dim, half, x.shape()[dim] - half) : x.narrow(dim, 0, half);
  }

  void write(const Tensor& x, const Tensor& out) const {
    if (are_few(out.numel())) return run_.copy(total(x), out);
    const int dim = dim_to_halve(x, false);
    for (const bool second : {false, true})
      write(half_of(x, dim, second), half_of(out, dim, second));
  }

  /// The result in the compute type.
  Tensor total(const Tensor& x) const {
    if (is_too_large_to_copy(x)) {
      const int dim = dim_to_halve(x, true);
      Tensor first = total(half_of(x, dim, false));
      const Tensor second = total(half_of(x, dim, true));
      const Tensor* halves[] = {&first, &second};
      run_.map(step_of(op_), compute_, halves, first);
      return first;
    }
    Shape kept = x.shape();
    for (const int dim : dims_) kept[dim] = 1;
    Tensor source = x;
    Shape lines = as_lines(x);
    if (lines.empty()) {
      Dims order;
      for (int dim = 0; dim < x.ndim(); ++dim) {
        if (!dims_.contains(dim)) order.push_back(dim);
      }
      order.append(dims_);
      source = x.permute(order);
      lines = {numel(kept), x.numel() / numel(kept), 1};
    }
    Tensor out = Tensor::empty(kept, compute_, x.device());
    run_.reduce(op_, identity(op_, dtype_), source.to(read_as(x)).contiguous().reshape(lines), out);
    return out;
  }

  const Kernels& run_;
  ReduceOp op_;
  const Dims& dims_;
  DType dtype_;
  DType compute_;
  int64_t piece_bytes_;
};

}  // namespace

Tensor reduce(ReduceOp op, const Tensor& x, const Dims& dims, DType dtype) {
  if (dims.empty()) return x.to(dtype);
  Shape kept = x.shape();
  for (const int dim : dims) kept[dim] = 1;
  const Kernels* run = numel(kept) == 0 ? nullptr : kernels_of(x.device());
  if (run == nullptr) return Tensor::empty(kept, dtype, x.device());
  return Reduction(*run, op, dims, dtype, x.nbytes()).of(x, kept);
}

}  // namespace tessera::detail::local
