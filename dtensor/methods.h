#pragma once

#include <optional>
#include <vector>

#include "tessera/base/dtype.h"
#include "tessera/dtensor/arguments.h"

namespace tessera {

struct BackwardOptions;
struct ClampOptions;
struct IndexPutOptions;
struct SortOptions;
struct TopkOptions;
struct ValuesAndIndices;
struct VarianceOptions;
namespace indexing {
class Index;
}

/// The common ops as methods of `DTensor`. Each means what the function of its name means, and is
/// defined beside it, so this folder knows them only by name.
class DTensorMethods {
 public:
  DTensor to(DType dtype) const;
  DTensor clone() const;
  DTensor contiguous() const;

  DTensor abs() const;
  DTensor neg() const;
  DTensor sign() const;
  DTensor floor() const;
  DTensor ceil() const;
  DTensor round() const;
  DTensor square() const;
  DTensor sqrt() const;
  DTensor rsqrt() const;
  DTensor exp() const;
  DTensor log() const;
  DTensor sin() const;
  DTensor cos() const;
  DTensor tanh() const;
  DTensor sigmoid() const;
  DTensor relu() const;
  DTensor isnan() const;
  DTensor pow(const TensorOrScalar& exponent) const;
  DTensor clamp(std::optional<Scalar> min, std::optional<Scalar> max) const;
  DTensor clamp(const ClampOptions& bounds) const;
  DTensor masked_fill(const DTensor& mask, Scalar value) const;
  DTensor tril(int64_t diagonal = 0) const;
  DTensor triu(int64_t diagonal = 0) const;
  DTensor matmul(const DTensor& other) const;

  DTensor sum(const DimList& dims = {}, const ReduceOptions& options = {}) const;
  DTensor mean(const DimList& dims = {}, const ReduceOptions& options = {}) const;
  DTensor prod(const DimList& dims = {}, const ReduceOptions& options = {}) const;
  DTensor amax(const DimList& dims = {}, const ReduceOptions& options = {}) const;
  DTensor amin(const DimList& dims = {}, const ReduceOptions& options = {}) const;
  DTensor any(const DimList& dims = {}, const ReduceOptions& options = {}) const;
  DTensor all(const DimList& dims = {}, const ReduceOptions& options = {}) const;
  DTensor logsumexp(const DimList& dims = {}, const ReduceOptions& options = {}) const;
  DTensor var(const DimList& dims = {}) const;
  DTensor var(const DimList& dims, const VarianceOptions& options) const;
  /// `stddev`
  DTensor std(const DimList& dims = {}) const;
  DTensor std(const DimList& dims, const VarianceOptions& options) const;
  /// `vector_norm`
  DTensor norm(double ord = 2, const DimList& dims = {}, const ReduceOptions& options = {}) const;
  DTensor max() const;
  DTensor min() const;
  /// `maximum` and `minimum`
  DTensor max(const DTensor& other) const;
  DTensor min(const DTensor& other) const;
  ValuesAndIndices max(int dim, const ReduceOptions& options = {}) const;
  ValuesAndIndices min(int dim, const ReduceOptions& options = {}) const;
  DTensor argmax(std::optional<int> dim = {}, const ReduceOptions& options = {}) const;
  DTensor argmin(std::optional<int> dim = {}, const ReduceOptions& options = {}) const;
  ValuesAndIndices topk(int64_t k, int dim = -1) const;
  ValuesAndIndices topk(int64_t k, int dim, const TopkOptions& options) const;
  ValuesAndIndices sort(int dim = -1) const;
  ValuesAndIndices sort(int dim, const SortOptions& options) const;
  DTensor argsort(int dim = -1) const;
  DTensor argsort(int dim, const SortOptions& options) const;
  DTensor cumsum(int dim) const;
  DTensor softmax(int dim) const;
  DTensor log_softmax(int dim) const;
  /// Options have names, as in x.std({}, {.correction = 0}); for x.max(0.5), write `maximum`.
  void sum(detail::NotADim auto) const = delete;
  void mean(detail::NotADim auto) const = delete;
  void var(detail::NotADim auto) const = delete;
  void std(detail::NotADim auto) const = delete;
  void max(detail::NotADim auto) const = delete;
  void min(detail::NotADim auto) const = delete;
  void argmax(detail::NotADim auto) const = delete;
  void argmin(detail::NotADim auto) const = delete;

  DTensor reshape(const Shape& shape) const;
  /// `reshape`
  DTensor view(const Shape& shape) const;
  DTensor flatten(int first = 0, int last = -1) const;
  DTensor unflatten(int dim, const Shape& sizes) const;
  DTensor squeeze(const DimList& dims = {}) const;
  DTensor unsqueeze(int dim) const;
  DTensor permute(const Dims& order) const;
  DTensor transpose(int dim0, int dim1) const;
  /// The transpose of a matrix. A tensor of fewer dims stays as it is.
  DTensor t() const;
  DTensor movedim(const DimList& source, const DimList& destination) const;
  DTensor expand(const Shape& shape) const;
  DTensor expand_as(const DTensor& other) const;
  DTensor repeat(const Shape& repeats) const;
  DTensor repeat_interleave(int64_t repeats, int dim) const;
  DTensor flip(const DimList& dims) const;
  DTensor narrow(int dim, int64_t start, int64_t length) const;
  DTensor select(int dim, int64_t index) const;
  std::vector<DTensor> chunk(int64_t count, int dim = 0) const;
  /// Into pieces of one size, and of these sizes.
  std::vector<DTensor> split(int64_t size, int dim = 0) const;
  std::vector<DTensor> split(std::initializer_list<int64_t> sizes, int dim = 0) const;
  std::vector<DTensor> split(const std::vector<int64_t>& sizes, int dim = 0) const;
  std::vector<DTensor> unbind(int dim = 0) const;

  DTensor gather(int dim, const DTensor& index) const;
  DTensor scatter(int dim, const DTensor& index, const TensorOrScalar& source) const;
  DTensor scatter_add(int dim, const DTensor& index, const DTensor& source) const;
  DTensor index_select(int dim, const DTensor& index) const;
  DTensor masked_select(const DTensor& mask) const;
  DTensor nonzero() const;
  /// Python's x[a, b, ...]; see ops/tensor_index.h.
  DTensor index(const std::vector<indexing::Index>& indices) const;
  DTensor operator[](const indexing::Index& index) const;
  DTensor operator[](std::initializer_list<indexing::Index> indices) const;

  /// These change the tensor, so they do not compile on a temporary such as x[0].
  DTensor& index_put_(const std::vector<indexing::Index>& indices, const TensorOrScalar& values) &;
  DTensor& index_put_(const std::vector<indexing::Index>& indices, const TensorOrScalar& values,
                      const IndexPutOptions& options) &;
  DTensor& masked_fill_(const DTensor& mask, Scalar value) &;
  DTensor& add_(const TensorOrScalar& other) &;
  DTensor& sub_(const TensorOrScalar& other) &;
  DTensor& mul_(const TensorOrScalar& other) &;
  DTensor& div_(const TensorOrScalar& other) &;
  DTensor& copy_(const TensorOrScalar& source) &;
  DTensor& fill_(const TensorOrScalar& value) &;
  DTensor& zero_() &;
  detail::a_temporary_cannot_change_use_index_put_ masked_fill_(const DTensor&, Scalar) && = delete;
  detail::a_temporary_cannot_change_use_index_put_ add_(const TensorOrScalar&) && = delete;
  detail::a_temporary_cannot_change_use_index_put_ sub_(const TensorOrScalar&) && = delete;
  detail::a_temporary_cannot_change_use_index_put_ mul_(const TensorOrScalar&) && = delete;
  detail::a_temporary_cannot_change_use_index_put_ div_(const TensorOrScalar&) && = delete;
  detail::a_temporary_cannot_change_use_index_put_ copy_(const TensorOrScalar&) && = delete;
  detail::a_temporary_cannot_change_use_index_put_ fill_(const TensorOrScalar&) && = delete;
  detail::a_temporary_cannot_change_use_index_put_ zero_() && = delete;

  void backward() const;
  void backward(const BackwardOptions& options) const;

 private:
  friend class DTensor;

  DTensorMethods() = default;

  const DTensor& self() const;
  DTensor& self();
};

}  // namespace tessera
