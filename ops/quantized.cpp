#include "tessera/ops/quantized.h"

#include <limits>

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/ops.h"
#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera {
namespace {

using namespace detail;

/// The most elements of a matrix that are float32 at a time.
constexpr int64_t kWidenedElements = int64_t{1} << 20;
/// For more rows of `x`, widening a tile once and multiplying with `gemm` is quicker.
constexpr int64_t kMostDirectRows = 16;

int64_t rows_in_tile(int64_t width) {
  return std::max<int64_t>(kWidenedElements / std::max<int64_t>(width, 1), 1);
}

void check_quantized(std::string_view op, const QuantizedMatrix& matrix) {
  const auto& [codes, scales] = matrix;
  if (codes.dtype() != DType::uint8 || scales.dtype() != DType::bfloat16 || codes.ndim() != 2 ||
      scales.shape() != with_extent(codes.shape(), 1, ceil_div(codes.size(1), kQuantizedGroup))) {
    fail("{}: the codes are {}{} and the scales {}{}; make both with quantize", op, codes.dtype(),
         codes.shape(), scales.dtype(), scales.shape());
  }
}

/// Describes the codes and the scales, whose rows are `rows`. Factor 0 is the columns.
void describe_matrix(Rule& rule, const Signature& call, Rule::Term rows) {
  rows.emplace_back(0);
  rule.operand(rows);
  rows.back() = rule.whole(call.shapes[1].back());
  rule.operand(rows);
}

/// Calls `use(rows, position)` for each run of the columns that this rank holds, with the position
/// of its first column in the shard.
void for_each_run(const Call& call, const std::function<void(const QuantizedRows&, int64_t)>& use) {
  if (call[0].numel() == 0) return;
  const Tensor codes = call[0].contiguous().reshape({-1, call[0].shape().back()});
  const Tensor scales = call[1].contiguous().reshape({codes.size(0), -1});
  int64_t position = 0;
  for (const Run run : call.indices(0)) {
    use({codes.narrow(1, position, run.size()), scales, run.begin}, position);
    position += run.size();
  }
}

Tensor widened(const Kernels& run, const QuantizedRows& rows) {
  Tensor out = Tensor::empty(rows.codes.shape(), DType::float32, rows.codes.device());
  run.fused().dequantize(rows, out);
  return out;
}

/// It takes rows in any number of dims.
const BuiltIn<> kDequantize({
    .name = "dequantize",
    .rule = [](const Signature& call) -> Rule {
      const Shape& shape = call.shapes[0];
      Rule rule;
      rule.free(shape.back());
      describe_matrix(rule, call, rule.free(shape.slice(0, shape.size() - 1)));
      return rule.result(rule.operands()[0], DType::float32);
    },
    .kernel =
        [](const Call& call, NoAttributes) {
          const Shape& shape = call.shape();
          Tensor out = Tensor::empty({numel(shape.slice(0, shape.size() - 1)), shape.back()},
                                     DType::float32, call.device());
          if (const Kernels* run = kernels(out)) {
            for_each_run(call, [&](const QuantizedRows& rows, int64_t position) {
              const Tensor part = widened(*run, rows);
              out.write(
                  {Runs::range(0, part.size(0)), Runs::range(position, position + part.size(1))},
                  part);
            });
          }
          return out.reshape(shape);
        },
});

void add_product(const Kernels& run, const Tensor& x, const QuantizedRows& rows, Tensor& out) {
  const int64_t m = x.size(0);
  const int64_t k = x.size(1);
  // A half type would round the weights again, so the result would depend on the number of rows.
  const Tensor wide = x.to(DType::float32).contiguous();
  if (m <= kMostDirectRows) return run.fused().quantized_product(wide, rows, out);
  for (int64_t first = 0; first < out.size(1); first += rows_in_tile(k)) {
    const int64_t count = std::min(rows_in_tile(k), out.size(1) - first);
    const QuantizedRows tile{rows.codes.narrow(0, first, count),
                             rows.scales.narrow(0, first, count), rows.first};
    const Tensor product = local::batched_matmul(
        wide.reshape({1, m, k}), widened(run, tile).reshape({1, count, k}).transpose(1, 2));
    const Tensor total = [&] {
      const Tensor before = out.narrow(1, first, count);
      return local::map(MapOp::add, DType::float32, {&product, &before});
    }();
    out.write({Runs::range(0, m), Runs::range(first, first + count)}, total.reshape({m, count}));
  }
}

/// Of the codes, the scales and x.
const BuiltIn<> kQuantizedProduct({
    .name = "quantized_linear",
    .rule = [](const Signature& call) -> Rule {
      const Shape& x = call.shapes[2];
      Rule rule;
      rule.reduced(x.back());
      const Rule::Factor outputs = rule.free(call.shapes[0][0]);
      describe_matrix(rule, call, {outputs});
      Rule::Term term = rule.free(x.slice(0, x.size() - 1));
      term.emplace_back(0);
      rule.operand(term);
      term.back() = outputs;
      return rule.result(term, call.dtypes[2])
          .work(2.0 / static_cast<double>(std::max<int64_t>(call.shapes[1][1], 1)));
    },
    .kernel =
        [](const Call& call, NoAttributes) {
          const Shape& shape = call.shape();
          const int64_t m = numel(shape.slice(0, shape.size() - 1));
          Tensor out = Tensor::zeros({m, shape.back()}, DType::float32, call.device());
          if (const Kernels* run = kernels(out)) {
            const Tensor x = call[2].reshape({m, call[2].shape().back()});
            for_each_run(call, [&](const QuantizedRows& rows, int64_t position) {
              add_product(*run, x.narrow(1, position, rows.codes.size(1)), rows, out);
            });
          }
          return out.to(call.dtype()).reshape(shape);
        },
    .composition = [](const Tensors& x, NoAttributes) -> Tensors {
      return {
          as_type(linear(as_type(x[2], DType::float32), kDequantize({x[0], x[1]})), x[2].dtype())};
    },
});

/// A maximum is exact, so groups that lie across ranks get the scale that one rank would give them.
QuantizedMatrix quantize_rows(const DTensor& rows) {
  const DTensor wide = to(rows, DType::float32);
  const int64_t groups = ceil_div(rows.size(1), kQuantizedGroup);
  const DTensor padded = pad(abs(wide), 1, 0, groups * kQuantizedGroup - rows.size(1));
  const DTensor largest = amax(unflatten(padded, 1, {groups, kQuantizedGroup}), 2);
  // A little more than a 127th, so that rounding the scale leaves no code out of range.
  const DTensor scales =
      to(largest.redistribute(rows.mesh(), with_dim(rows.layout(), 1, DimLayout(groups), {})) / 126,
         DType::bfloat16);
  const DTensor divisors = maximum(to(scales, DType::float32), std::numeric_limits<float>::min());
  const DTensor steps =
      wide / index_select(divisors, 1, floor_divide(arange_like(rows, 1), kQuantizedGroup));
  return {to(round(steps) + kZeroCode, DType::uint8), scales};
}

}  // namespace

QuantizedMatrix quantize(const DTensor& matrix) {
  const Composition steps("quantize");
  require_floating("quantize", matrix);
  if (matrix.ndim() != 2 || matrix.numel() == 0) {
    fail("quantize: the tensor has the shape {}; it must be a matrix with elements",
         matrix.shape());
  }
  const DTensor values = with_nothing_pending(matrix.detach());
  Tensors codes;
  Tensors scales;
  for (const DTensor& rows : split(values, rows_in_tile(matrix.size(1)) * 4, 0)) {
    const QuantizedMatrix part = quantize_rows(rows);
    codes.push_back(part.codes);
    scales.push_back(part.scales);
  }
  const Layout by_rows = with_dim(values.layout(), 1, DimLayout(scales[0].size(1)), {});
  return {laid_out_like("quantize", cat(codes), values),
          cat(scales).redistribute(values.mesh(), by_rows)};
}

DTensor dequantize(const QuantizedMatrix& matrix) {
  check_quantized("dequantize", matrix);
  return kDequantize({matrix.codes, matrix.scales});
}

DTensor quantized_linear(const DTensor& x, const QuantizedMatrix& weight, const DTensor& bias) {
  const Composition steps("quantized_linear");
  check_quantized("quantized_linear", weight);
  const Shape& shape = weight.codes.shape();
  if (x.ndim() == 0 || x.size(-1) != shape[1] || compute_type(x.dtype()) != DType::float32 ||
      (bias.defined() && bias.shape() != Shape{shape[0]})) {
    fail(
        "quantized_linear: the input is {}{}{}, but a weight of shape {} calls for float32 or a "
        "half type, [..., {}], and a bias of [{}]",
        x.dtype(), x.shape(), bias.defined() ? text(" and the bias {}", bias.shape()) : "", shape,
        shape[1], shape[0]);
  }
  const DTensor product = kQuantizedProduct({weight.codes, weight.scales, x});
  return bias.defined() ? add_term(product, as_type(bias, x.dtype())) : product;
}

DTensor quantized_embedding(const DTensor& indices, const QuantizedMatrix& weight) {
  const Composition steps("quantized_embedding");
  check_quantized("quantized_embedding", weight);
  return kDequantize({embedding(indices, weight.codes), embedding(indices, weight.scales)});
}

}  // namespace tessera
