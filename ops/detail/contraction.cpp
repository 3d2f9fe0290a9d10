#include "tessera/ops/detail/contraction.h"

#include <map>

#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/engine_mode.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/complex_numbers.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/indexing.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/unary.h"

namespace tessera::detail {
namespace {

/// They print as the letters that they are. Those of dims that broadcast are negative numbers.
struct Labels : Dims {
  friend std::string to_string(const Labels& labels) {
    std::vector<std::string> names;
    for (const int label : labels)
      names.push_back(label < 'A' ? std::to_string(label)
                                  : std::string(1, static_cast<char>(label)));
    return text("[{}]", join(names));
  }
};

/// The labels of the two operands and of the result.
struct Product {
  Labels a;
  Labels b;
  Labels result;
  /// In backward: a sum that the kernel takes over and adds to, if it lies like the product.
  DTensor* total = nullptr;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("a", a);
    writer.for_rule("b", b);
    writer.for_rule("result", result);
  }
};

Rule product_rule(const Signature& call) {
  const int given = call.shapes[0].size() + call.shapes[1].size();
  const Attributes kept = call.attributes.slice(given, call.attributes.size());
  Rule rule;
  std::map<int64_t, Rule::Factor> factors;
  int next = 0;
  for (const Shape& shape : call.shapes) {
    Rule::Term term;
    for (const int64_t extent : shape) {
      const int64_t label = call.attributes[next++];
      if (!factors.contains(label)) {
        factors[label] = kept.contains(label) ? rule.free(extent) : rule.reduced(extent);
      }
      term.emplace_back(factors[label]);
    }
    rule.operand(term);
  }
  Rule::Term result;
  for (const int64_t label : kept) result.emplace_back(factors.at(label));
  return rule.result(result, promote_types(call.dtypes[0], call.dtypes[1]))
      .linear_in({0})
      .linear_in({1})
      .guarded(Rule::Guard::strict_only)
      .work(2);
}

Dims positions(const Dims& wanted, const Dims& labels) {
  Dims found;
  for (const int label : wanted) found.push_back(labels.find(label));
  return found;
}

Dims joined(Dims first, const Dims& second, const Dims& third) {
  first.append(second);
  first.append(third);
  return first;
}

/// `x` with one dim for each of the three lists of labels. It is a copy only if the dims of some
/// list are not evenly spaced in memory.
Tensor as_matrices(const Tensor& x, const Dims& labels, const Dims& batch, const Dims& rows,
                   const Dims& columns) {
  Shape shape = {1, 1, 1};
  Shape strides = {1, 1, 1};
  bool is_view = x.numel() > 0;
  int merged = 0;
  for (const Dims* list : {&batch, &rows, &columns}) {
    for (const int label : *list) {
      const int dim = labels.find(label);
      const int64_t extent = x.shape()[dim];
      if (extent == 1) continue;
      is_view = is_view && (shape[merged] == 1 || strides[merged] == extent * x.strides()[dim]);
      shape[merged] *= extent;
      strides[merged] = x.strides()[dim];
    }
    ++merged;
  }
  return is_view ? strided_view(x, shape, strides)
                 : x.permute(positions(joined(batch, rows, columns), labels)).reshape(shape);
}

/// As one batched matrix product, with views wherever the strides allow. If `total` is defined, it
/// is added.
Tensor multiply(const Tensor& a, const Dims& of_a, const Tensor& b, const Dims& of_b,
                const Dims& result, const Shape& shape, Tensor total) {
  Dims batch;
  Dims rows;
  Dims columns;
  Dims summed;
  for (const int label : result) {
    (!of_b.contains(label) ? rows : !of_a.contains(label) ? columns : batch).push_back(label);
  }
  // The operand whose dims come first gives the rows, so that the result is contiguous.
  if (!rows.empty() && !columns.empty() && result.find(columns[0]) < result.find(rows[0])) {
    return multiply(b, of_b, a, of_a, result, shape, std::move(total));
  }
  for (const int label : of_a) {
    if (!result.contains(label)) summed.push_back(label);
  }
  const Tensor left = as_matrices(a, of_a, batch, rows, summed);
  const Tensor right = as_matrices(b, of_b, batch, summed, columns);
  Tensor product;
  if (total.defined()) {
    product = as_matrices(std::exchange(total, {}), result, batch, rows, columns);
    local::add_batched_matmul(product, left, right);
  } else {
    product = local::batched_matmul(left, right);
  }
  // The product is contiguous.
  const Dims order = joined(batch, rows, columns);
  if (order == result) return strided_view(product, shape, row_major_strides(shape));
  return product.reshape(pick(shape, positions(order, result))).permute(positions(result, order));
}

/// Where a label stands twice, keeps the diagonal.
void take_diagonals(Labelled& x) {
  for (int dim = x.labels.size() - 1; dim > 0; --dim) {
    const int first = x.labels.find(x.labels[dim]);
    if (first == dim) continue;
    const DTensor index = along(arange_like(x.tensor, first), first, x.tensor.ndim());
    x.tensor =
        squeeze(gather(x.tensor, dim, expand(index, with_extent(x.tensor.shape(), dim, 1))), dim);
    x.labels.erase(dim);
  }
}

/// Drops the dims for which `goes(label, extent)` holds, by squeezing or summing.
template <class Goes>
void drop_dims(Labelled& x, const Goes& goes) {
  Dims dims;
  for (int dim = x.labels.size() - 1; dim >= 0; --dim) {
    if (!goes(x.labels[dim], x.tensor.shape()[dim])) continue;
    dims.push_back(dim);
    x.labels.erase(dim);
  }
  if (dims.empty()) return;
  const bool single = numel(pick(x.tensor.shape(), dims)) == 1;
  x.tensor = single ? squeeze(x.tensor, dims) : as_type(sum(x.tensor, dims), x.tensor.dtype());
}

// Summing each rank's piece of a cut dim into one index, and spreading that index over the piece
// again, are each other's gradients. The second operand has the layout of the result.

DTensor spread(const DTensor& subtotals, const DTensor& like, int dim);

const BuiltIn<Along> kSubtotals({
    .name = "subtotals",
    .gradient = [](const OpBackward& backward, const Along& a) -> Gradients {
      return {spread(backward.grad(), backward.like(0), a.dim)};
    },
    .uses = uses_nothing(),
    .composition = [](const Tensors& x, const Along& a) -> Tensors {
      const TensorState& source = state_of(x[0]);
      std::vector<DimLayout> dims = source.layout.dims();
      dims[a.dim] = dims[a.dim].with_pieces_of_at_most(1);
      const Tensor totals = local::reduce(ReduceOp::sum, source.shard, {a.dim}, x[0].dtype());
      const DTensor y =
          wrap(totals.narrow(a.dim, 0, std::min<int64_t>(source.shard.shape()[a.dim], 1)),
               source.mesh, {source.mesh.shape(), std::move(dims), {}});
      state_of(y).provenance.reduced_layouts =
          source.provenance.reduced_layouts + source.layout.hash();
      return {y};
    },
});

const BuiltIn<Along> kSpread({
    .name = "spread_subtotals",
    .gradient = [](const OpBackward& backward, const Along& a) -> Gradients {
      return {kSubtotals({backward.grad()}, a), {}};
    },
    .uses = uses_nothing(),
    .composition = [](const Tensors& x, const Along& /*attributes*/) -> Tensors {
      const TensorState& like = state_of(x[1]);
      return {wrap(state_of(x[0]).shard.expand(like.shard.shape()), like.mesh, like.layout)};
    },
});

DTensor spread(const DTensor& subtotals, const DTensor& like, int dim) {
  return kSpread({subtotals, like}, {dim});
}

/// Sums the labels of `x` that are not `needed`. A cut one would leave a sum pending, which no
/// product lets through. So that label stays, with a subtotal for each rank, until the end.
template <class Needed>
void sum_before_product(Labelled& x, const Needed& needed, Dims& summed_last) {
  // In strict mode a product lets the sum through, and a captured shape must not follow a layout.
  const bool can_wait = x.tensor.layout().pending().empty() && !is_complex(x.tensor.dtype()) &&
                        !is_strict() && !current_capture();
  for (int dim = 0; can_wait && dim < x.labels.size(); ++dim) {
    if (needed(x.labels[dim]) || x.tensor.layout().cut_dims(dim).empty()) continue;
    x.tensor = kSubtotals({x.tensor}, {dim});
    summed_last.push_back(x.labels[dim]);
  }
  drop_dims(x, [&](int label, int64_t) { return !needed(label) && !summed_last.contains(label); });
}

std::map<int, int64_t> label_extents(std::string_view op, const std::vector<Labelled>& operands) {
  std::map<int, int64_t> extents;
  std::vector<Shape> shapes;
  shapes.reserve(operands.size());
  for (const Labelled& x : operands) shapes.push_back(x.tensor.shape());
  for (const Labelled& x : operands) {
    for (int dim = 0; dim < x.labels.size(); ++dim) {
      const int64_t own = x.tensor.shape()[dim];
      const int64_t twin = x.tensor.shape()[x.labels.find(x.labels[dim])];
      int64_t& extent = extents.try_emplace(x.labels[dim], own).first->second;
      if (extent == 1) extent = own;
      if (own != twin || (own != extent && own != 1)) {
        fail("{}: dims of the shapes {} that belong together have the extents {} and {}", op,
             join(shapes, " and "), own != twin ? twin : extent, own);
      }
    }
  }
  return extents;
}

OpShards product_kernel(const Call& call, const Product& labels) {
  Tensor total = take_total(call, 0, labels.total);
  return multiply(call[0], labels.a, call[1], labels.b, labels.result, call.shape(),
                  std::move(total));
}

const BuiltIn<Product> kProduct(
    {
        .name = "matmul",
        .rule = product_rule,
        .kernel = product_kernel,
        .gradient =
            [](const OpBackward& backward, const Product& p) {
              // A graph keeps the attributes, and must not keep a total.
              const bool adds = !is_grad_enabled() && !current_capture();
              const auto total = [&](int i) { return adds ? backward.plain().totals[i] : nullptr; };
              const DTensor& g = backward.grad();
              Gradients gradients(2);
              if (backward.needs(0))
                gradients[0] = kProduct({g, backward.operand(1)}, {p.result, p.b, p.a, total(0)});
              if (backward.needs(1))
                gradients[1] = kProduct({backward.operand(0), g}, {p.a, p.result, p.b, total(1)});
              return gradients;
            },
        .uses = {{.operands = {1}}, {.operands = {0}}},
    },
    {.is_product = true});

}  // namespace

void check_dtypes(std::string_view op, DType a, DType b) {
  if (a != b || a == DType::boolean) {
    fail("{}: the operands are {} and {}; convert them to one dtype other than bool", op, a, b);
  }
}

DTensor contract(const Labelled& a, const Labelled& b, const Dims& result) {
  const auto times = [&](const DTensor& x, const DTensor& y) {
    return kProduct({x, y}, {{a.labels}, {b.labels}, {result}});
  };
  if (!is_complex(a.tensor.dtype())) return times(a.tensor, b.tensor);
  const DTensor p = contiguous(real(a.tensor));
  const DTensor q = contiguous(imag(a.tensor));
  const DTensor r = contiguous(real(b.tensor));
  const DTensor s = contiguous(imag(b.tensor));
  const DTensor real_part = times(p, r) - times(q, s);
  return make_complex(real_part, times(p, s) + times(q, r));
}

DTensor contract_all(std::string_view op, std::vector<Labelled> operands, const Dims& result) {
  const std::map<int, int64_t> extents = label_extents(op, operands);
  for (size_t i = 1; i < operands.size(); ++i) {
    check_dtypes(op, operands[0].tensor.dtype(), operands[i].tensor.dtype());
  }
  for (Labelled& x : operands) {
    take_diagonals(x);
    drop_dims(x, [&](int label, int64_t extent) { return extent != extents.at(label); });
  }
  const auto needed_from = [&](size_t first, int label) {
    return result.contains(label) ||
           std::any_of(operands.begin() + static_cast<int64_t>(first), operands.end(),
                       [&](const Labelled& x) { return x.labels.contains(label); });
  };
  Labelled product = operands[0];
  if (operands.size() == 1) {
    drop_dims(product, [&](int label, int64_t) { return !result.contains(label); });
    return permute(product.tensor, positions(result, product.labels));
  }
  Dims summed_last;
  sum_before_product(
      product, [&](int label) { return needed_from(1, label); }, summed_last);
  for (size_t i = 1; i < operands.size(); ++i) {
    Labelled& next = operands[i];
    sum_before_product(
        next,
        [&](int label) { return product.labels.contains(label) || needed_from(i + 1, label); },
        summed_last);
    Dims kept;
    for (const int label : joined(result, product.labels, next.labels)) {
      const bool present = product.labels.contains(label) || next.labels.contains(label);
      const bool stays = needed_from(i + 1, label) || summed_last.contains(label);
      if (present && stays && !kept.contains(label)) kept.push_back(label);
    }
    product = {contract(product, next, kept), kept};
  }
  drop_dims(product, [&](int label, int64_t) { return summed_last.contains(label); });
  return product.tensor;
}

}  // namespace tessera::detail
