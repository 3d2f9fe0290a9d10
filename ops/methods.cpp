#include "tessera/base/detail/format.h"
#include "tessera/ops/ops.h"

namespace tessera {

DTensor DTensorMethods::to(DType dtype) const { return tessera::to(self(), dtype); }
DTensor DTensorMethods::clone() const { return tessera::clone(self()); }
DTensor DTensorMethods::contiguous() const { return tessera::contiguous(self()); }

DTensor DTensorMethods::abs() const { return tessera::abs(self()); }
DTensor DTensorMethods::neg() const { return tessera::neg(self()); }
DTensor DTensorMethods::sign() const { return tessera::sign(self()); }
DTensor DTensorMethods::floor() const { return tessera::floor(self()); }
DTensor DTensorMethods::ceil() const { return tessera::ceil(self()); }
DTensor DTensorMethods::round() const { return tessera::round(self()); }
DTensor DTensorMethods::square() const { return tessera::square(self()); }
DTensor DTensorMethods::sqrt() const { return tessera::sqrt(self()); }
DTensor DTensorMethods::rsqrt() const { return tessera::rsqrt(self()); }
DTensor DTensorMethods::exp() const { return tessera::exp(self()); }
DTensor DTensorMethods::log() const { return tessera::log(self()); }
DTensor DTensorMethods::sin() const { return tessera::sin(self()); }
DTensor DTensorMethods::cos() const { return tessera::cos(self()); }
DTensor DTensorMethods::tanh() const { return tessera::tanh(self()); }
DTensor DTensorMethods::sigmoid() const { return tessera::sigmoid(self()); }
DTensor DTensorMethods::relu() const { return tessera::relu(self()); }
DTensor DTensorMethods::isnan() const { return tessera::isnan(self()); }
DTensor DTensorMethods::pow(const TensorOrScalar& exponent) const {
  return tessera::pow(self(), exponent);
}
DTensor DTensorMethods::clamp(std::optional<Scalar> min, std::optional<Scalar> max) const {
  return tessera::clamp(self(), min, max);
}
DTensor DTensorMethods::clamp(const ClampOptions& bounds) const {
  return tessera::clamp(self(), bounds);
}
DTensor DTensorMethods::masked_fill(const DTensor& mask, Scalar value) const {
  return tessera::masked_fill(self(), mask, value);
}
DTensor DTensorMethods::tril(int64_t diagonal) const { return tessera::tril(self(), diagonal); }
DTensor DTensorMethods::triu(int64_t diagonal) const { return tessera::triu(self(), diagonal); }
DTensor DTensorMethods::matmul(const DTensor& other) const {
  return tessera::matmul(self(), other);
}

DTensor DTensorMethods::sum(const DimList& dims, const ReduceOptions& options) const {
  return tessera::sum(self(), dims, options);
}
DTensor DTensorMethods::mean(const DimList& dims, const ReduceOptions& options) const {
  return tessera::mean(self(), dims, options);
}
DTensor DTensorMethods::prod(const DimList& dims, const ReduceOptions& options) const {
  return tessera::prod(self(), dims, options);
}
DTensor DTensorMethods::amax(const DimList& dims, const ReduceOptions& options) const {
  return tessera::amax(self(), dims, options);
}
DTensor DTensorMethods::amin(const DimList& dims, const ReduceOptions& options) const {
  return tessera::amin(self(), dims, options);
}
DTensor DTensorMethods::any(const DimList& dims, const ReduceOptions& options) const {
  return tessera::any(self(), dims, options);
}
DTensor DTensorMethods::all(const DimList& dims, const ReduceOptions& options) const {
  return tessera::all(self(), dims, options);
}
DTensor DTensorMethods::logsumexp(const DimList& dims, const ReduceOptions& options) const {
  return tessera::logsumexp(self(), dims, options);
}
DTensor DTensorMethods::var(const DimList& dims) const { return tessera::var(self(), dims); }
DTensor DTensorMethods::var(const DimList& dims, const VarianceOptions& options) const {
  return tessera::var(self(), dims, options);
}
DTensor DTensorMethods::std(const DimList& dims) const { return tessera::stddev(self(), dims); }
DTensor DTensorMethods::std(const DimList& dims, const VarianceOptions& options) const {
  return tessera::stddev(self(), dims, options);
}
DTensor DTensorMethods::norm(double ord, const DimList& dims, const ReduceOptions& options) const {
  return vector_norm(self(), dims, {.ord = ord, .keepdim = options.keepdim});
}
DTensor DTensorMethods::max() const { return amax(); }
DTensor DTensorMethods::min() const { return amin(); }
DTensor DTensorMethods::max(const DTensor& other) const { return maximum(self(), other); }
DTensor DTensorMethods::min(const DTensor& other) const { return minimum(self(), other); }
ValuesAndIndices DTensorMethods::max(int dim, const ReduceOptions& options) const {
  return tessera::max(self(), dim, options);
}
ValuesAndIndices DTensorMethods::min(int dim, const ReduceOptions& options) const {
  return tessera::min(self(), dim, options);
}
DTensor DTensorMethods::argmax(std::optional<int> dim, const ReduceOptions& options) const {
  return tessera::argmax(self(), dim, options);
}
DTensor DTensorMethods::argmin(std::optional<int> dim, const ReduceOptions& options) const {
  return tessera::argmin(self(), dim, options);
}
ValuesAndIndices DTensorMethods::topk(int64_t k, int dim) const {
  return tessera::topk(self(), k, dim);
}
ValuesAndIndices DTensorMethods::topk(int64_t k, int dim, const TopkOptions& options) const {
  return tessera::topk(self(), k, dim, options);
}
ValuesAndIndices DTensorMethods::sort(int dim) const { return tessera::sort(self(), dim); }
ValuesAndIndices DTensorMethods::sort(int dim, const SortOptions& options) const {
  return tessera::sort(self(), dim, options);
}
DTensor DTensorMethods::argsort(int dim) const { return tessera::argsort(self(), dim); }
DTensor DTensorMethods::argsort(int dim, const SortOptions& options) const {
  return tessera::argsort(self(), dim, options);
}
DTensor DTensorMethods::cumsum(int dim) const { return tessera::cumsum(self(), dim); }
DTensor DTensorMethods::softmax(int dim) const { return tessera::softmax(self(), dim); }
DTensor DTensorMethods::log_softmax(int dim) const { return tessera::log_softmax(self(), dim); }

DTensor DTensorMethods::reshape(const Shape& shape) const {
  return tessera::reshape(self(), shape);
}
DTensor DTensorMethods::view(const Shape& shape) const { return tessera::reshape(self(), shape); }
DTensor DTensorMethods::flatten(int first, int last) const {
  return tessera::flatten(self(), first, last);
}
DTensor DTensorMethods::unflatten(int dim, const Shape& sizes) const {
  return tessera::unflatten(self(), dim, sizes);
}
DTensor DTensorMethods::squeeze(const DimList& dims) const {
  return tessera::squeeze(self(), dims);
}
DTensor DTensorMethods::unsqueeze(int dim) const { return tessera::unsqueeze(self(), dim); }
DTensor DTensorMethods::permute(const Dims& order) const { return tessera::permute(self(), order); }
DTensor DTensorMethods::transpose(int dim0, int dim1) const {
  return tessera::transpose(self(), dim0, dim1);
}
DTensor DTensorMethods::t() const {
  if (self().ndim() > 2) {
    detail::fail("t: the tensor has the shape {}; use transpose for more than two dims",
                 self().shape());
  }
  return transpose(0, -1);
}
DTensor DTensorMethods::movedim(const DimList& source, const DimList& destination) const {
  return tessera::movedim(self(), source, destination);
}
DTensor DTensorMethods::expand_as(const DTensor& other) const { return expand(other.shape()); }
DTensor DTensorMethods::expand(const Shape& shape) const { return tessera::expand(self(), shape); }
DTensor DTensorMethods::repeat(const Shape& repeats) const {
  return tessera::repeat(self(), repeats);
}
DTensor DTensorMethods::repeat_interleave(int64_t repeats, int dim) const {
  return tessera::repeat_interleave(self(), repeats, dim);
}
DTensor DTensorMethods::flip(const DimList& dims) const { return tessera::flip(self(), dims); }
DTensor DTensorMethods::narrow(int dim, int64_t start, int64_t length) const {
  return tessera::narrow(self(), dim, start, length);
}
DTensor DTensorMethods::select(int dim, int64_t index) const {
  return tessera::select(self(), dim, index);
}
std::vector<DTensor> DTensorMethods::chunk(int64_t count, int dim) const {
  return tessera::chunk(self(), count, dim);
}
std::vector<DTensor> DTensorMethods::split(int64_t size, int dim) const {
  return tessera::split(self(), size, dim);
}
std::vector<DTensor> DTensorMethods::split(std::initializer_list<int64_t> sizes, int dim) const {
  return tessera::split(self(), std::vector(sizes), dim);
}
std::vector<DTensor> DTensorMethods::split(const std::vector<int64_t>& sizes, int dim) const {
  return tessera::split(self(), sizes, dim);
}
std::vector<DTensor> DTensorMethods::unbind(int dim) const { return tessera::unbind(self(), dim); }

DTensor DTensorMethods::gather(int dim, const DTensor& index) const {
  return tessera::gather(self(), dim, index);
}
DTensor DTensorMethods::scatter(int dim, const DTensor& index, const TensorOrScalar& source) const {
  return tessera::scatter(self(), dim, index, source);
}
DTensor DTensorMethods::scatter_add(int dim, const DTensor& index, const DTensor& source) const {
  return tessera::scatter_add(self(), dim, index, source);
}
DTensor DTensorMethods::index_select(int dim, const DTensor& index) const {
  return tessera::index_select(self(), dim, index);
}
DTensor DTensorMethods::masked_select(const DTensor& mask) const {
  return tessera::masked_select(self(), mask);
}
DTensor DTensorMethods::nonzero() const { return tessera::nonzero(self()); }
DTensor DTensorMethods::index(const std::vector<indexing::Index>& indices) const {
  return detail::read_at(self(), indices);
}
DTensor DTensorMethods::operator[](const indexing::Index& index) const {
  return detail::read_at(self(), {index});
}
DTensor DTensorMethods::operator[](std::initializer_list<indexing::Index> indices) const {
  return detail::read_at(self(), indices);
}

DTensor& DTensorMethods::index_put_(const std::vector<indexing::Index>& indices,
                                    const TensorOrScalar& values) & {
  return tessera::index_put_(self(), indices, values);
}
DTensor& DTensorMethods::index_put_(const std::vector<indexing::Index>& indices,
                                    const TensorOrScalar& values,
                                    const IndexPutOptions& options) & {
  return tessera::index_put_(self(), indices, values, options);
}
DTensor& DTensorMethods::masked_fill_(const DTensor& mask, Scalar value) & {
  return tessera::masked_fill_(self(), mask, value);
}
DTensor& DTensorMethods::add_(const TensorOrScalar& other) & {
  return tessera::add_(self(), other);
}
DTensor& DTensorMethods::sub_(const TensorOrScalar& other) & {
  return tessera::sub_(self(), other);
}
DTensor& DTensorMethods::mul_(const TensorOrScalar& other) & {
  return tessera::mul_(self(), other);
}
DTensor& DTensorMethods::div_(const TensorOrScalar& other) & {
  return tessera::div_(self(), other);
}
DTensor& DTensorMethods::copy_(const TensorOrScalar& source) & {
  return tessera::copy_(self(), source);
}
DTensor& DTensorMethods::fill_(const TensorOrScalar& value) & {
  return tessera::fill_(self(), value);
}
DTensor& DTensorMethods::zero_() & { return fill_(0); }

}  // namespace tessera
