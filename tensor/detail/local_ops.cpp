#include "tessera/tensor/detail/local_ops.h"

#include <limits>

#include "tessera/base/detail/format.h"
#include "tessera/tensor/cuda/device.h"
#include "tessera/tensor/detail/with_type.h"

namespace tessera::detail::local {
namespace {

/// [the dims before `first`, the dims first to last, the dims after `last`], each merged.
Shape around(const Shape& shape, int first, int last) {
  return {numel(shape.slice(0, first)), numel(shape.slice(first, last + 1)),
          numel(shape.slice(last + 1, shape.size()))};
}

Shape with_one_more(Shape values, int64_t last) {
  values.push_back(last);
  return values;
}

template <class T>
Scalar limit(bool highest) {
  return highest ? std::numeric_limits<T>::max() : std::numeric_limits<T>::min();
}

}  // namespace

Scalar identity(ReduceOp op, DType dtype) {
  if (op == ReduceOp::prod) return 1;
  if (op == ReduceOp::sum || op == ReduceOp::avg) return 0;
  const bool highest = op == ReduceOp::min;
  switch (dtype) {
    case DType::boolean:
      return highest;
    case DType::uint8:
      return limit<uint8_t>(highest);
    case DType::int32:
      return limit<int32_t>(highest);
    case DType::int64:
      return limit<int64_t>(highest);
    default:
      return (highest ? 1 : -1) * std::numeric_limits<double>::infinity();
  }
}

Tensor map(MapOp op, DType dtype, std::initializer_list<const Tensor*> inputs) {
  Shape shape;
  for (const Tensor* x : inputs) shape = broadcast_shapes("map", shape, x->shape());
  for (const Tensor* x : inputs) require_real(x->dtype());
  Tensor out = Tensor::empty(shape, dtype, (*inputs.begin())->device());
  if (const auto* run = kernels(out)) run->map(op, compute_type(dtype), inputs, out);
  return out;
}

Tensor map(MapOp op, const Tensor& x, Scalar number) {
  const Tensor other = Tensor::full({}, number, x.dtype());
  return map(op, x.dtype(), {&x, &other});
}

Tensor scan(const Tensor& x, int dim, DType dtype, MapOp step) {
  const Tensor out = Tensor::empty(x.shape(), compute_type(dtype), x.device());
  if (const auto* run = kernels(out)) {
    run->scan(step, x.to(out.dtype()).contiguous().reshape(around(x.shape(), dim, dim)), out);
  }
  return out.to(dtype);
}

Tensor sort(const Tensor& x, int dim, int64_t count, bool descending) {
  const Tensor rows = x.transpose(dim, -1);
  Shape shape = rows.shape();
  shape.back() = count;
  const Tensor out = Tensor::empty(shape, DType::int64, x.device());
  if (const auto* run = kernels(out)) {
    run->sort(rows.to(compute_type(x.dtype())).contiguous().reshape({-1, x.shape()[dim]}),
              descending, out.reshape({-1, count}));
  }
  return out.transpose(dim, -1);
}

Tensor search(const Tensor& sorted, const Tensor& values, SearchOrder order) {
  Tensor out = Tensor::empty(values.shape(), DType::int64, values.device());
  if (const auto* run = kernels(out)) {
    const int64_t rows = numel(sorted.shape().slice(0, sorted.ndim() - 1));
    const auto as_rows = [rows](const Tensor& x) {
      return x.to(compute_type(x.dtype())).contiguous().reshape({rows, x.numel() / rows});
    };
    run->search(as_rows(sorted), as_rows(values), order, out);
  }
  return out;
}

Tensor locate(std::string_view op, const Tensor& indices, const Runs& held, int64_t extent) {
  Tensor out = Tensor::empty(indices.shape(), DType::int64, indices.device());
  if (const auto* run = kernels(out)) {
    run->locate(op, indices.to(DType::int64).contiguous(), held, extent, out);
  }
  return out;
}

Tensor gather(const Tensor& x, int dim, const Tensor& positions) {
  Shape shape = x.shape();
  shape[dim] = positions.shape()[dim];
  Tensor out = Tensor::empty(shape, x.dtype(), x.device());
  if (const auto* run = kernels(out)) {
    run->gather(x.contiguous().reshape(around(x.shape(), dim, dim)),
                positions.expand(shape).reshape(around(shape, dim, dim)), out);
  }
  return out;
}

void scatter(Tensor& target, int dim, const Tensor& positions, const Tensor& source,
             std::optional<ReduceOp> op) {
  const Kernels* run = kernels(source);
  if (run == nullptr) return;
  const DType dtype = target.dtype();
  if (is_complex(dtype) && op == ReduceOp::sum) {
    Tensor pairs = std::exchange(target, {}).view_as_real();
    const Tensor places = positions.expand(source.shape());
    scatter(
        pairs, dim,
        strided_view(places, with_one_more(places.shape(), 1), with_one_more(places.strides(), 0)),
        source.to(dtype).view_as_real(), op);
    target = pairs.view_as_complex();
    return;
  }
  const DType compute = op ? compute_type(dtype) : dtype;
  const Shape flat = around(source.shape(), dim, dim);
  const Tensor terms = source.to(op && is_half(dtype) ? run->operand_type(dtype) : compute)
                           .contiguous()
                           .reshape(flat);
  target = target.to(compute);
  target.mutable_bytes();
  run->scatter(terms, positions.expand(source.shape()).reshape(flat), op,
               target.reshape(around(target.shape(), dim, dim)));
  target = target.to(dtype);
}

Tensor true_positions(const Tensor& counted, int64_t count) {
  return search(counted, iota(count, counted.device()), {.after_equal = true});
}

void refuse_any(const Tensor& faults, std::string_view message) {
  if (kernels(faults) == nullptr) return;
  const Tensor any = reduce(ReduceOp::max, faults, all_dims(faults.ndim()), DType::boolean);
  if (any.device() == Device::cuda) return cuda::refuse_if(any, message);
  if (any.device() == Device::cpu && any.item<bool>()) fail("{}", message);
}

Tensor batched_matmul(const Tensor& a, const Tensor& b) {
  const Shape shape = {a.shape()[0], a.shape()[1], b.shape()[2]};
  const DType dtype = promote_types(a.dtype(), b.dtype());
  require_real(dtype);
  if (a.shape()[2] == 0) return Tensor::zeros(shape, dtype, a.device());
  if (!is_floating(dtype) && dtype != DType::int64) {
    return batched_matmul(a.to(DType::int64), b.to(DType::int64)).to(dtype);
  }
  Tensor out = Tensor::empty(shape, dtype, a.device());
  if (const auto* run = kernels(out)) run->gemm(a, b, false, out);
  return out;
}

void add_batched_matmul(Tensor& total, const Tensor& a, const Tensor& b) {
  total.mutable_bytes();
  const Kernels* run = kernels(total);
  if (run != nullptr && a.shape()[2] > 0) run->gemm(a, b, true, total);
}

void copy_into(const Tensor& view, const Tensor& source) {
  if (const auto* run = kernels(view)) run->copy(source, view);
}

void add_into(const Tensor& view, const Tensor& term) {
  if (is_complex(view.dtype())) return add_into(view.view_as_real(), term.view_as_real());
  copy_into(view, map(MapOp::add, view.dtype(), {&view, &term}));
}

Tensor fft(Tensor x, int dim, bool inverse, double scale) {
  const Shape lines = around(x.shape(), dim, dim);
  x = x.contiguous();
  Tensor out = x.is_writable() ? x : Tensor::empty(x.shape(), x.dtype(), x.device());
  if (const auto* run = kernels(out))
    run->fft(x.reshape(lines), inverse, scale, out.reshape(lines));
  return out;
}

Tensor index_tensor(const Runs& indices, Device device) {
  if (device == Device::meta) return Tensor::empty({indices.size()}, DType::int64, device);
  return Tensor::from(indices.to_vector()).to(device);
}

}  // namespace tessera::detail::local
