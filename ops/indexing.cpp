// Picking whole slices by index.

#include "tessera/ops/indexing.h"

#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/lookup.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/detail/windows.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;

// In both rules factor 0 is the indexed dim, whose place the dims of the index take.

Rule::Term spliced(const Rule::Term& before, const Rule::Term& middle, const Rule::Term& after) {
  Rule::Term term = before;
  term.insert(term.end(), middle.begin(), middle.end());
  term.insert(term.end(), after.begin(), after.end());
  return term;
}

Rule take_rule(const Signature& call) {
  const Shape& x = call.shapes[0];
  const auto dim = static_cast<int>(call.attributes[0]);
  Rule rule;
  const Rule::Factor indexed = rule.reduced(x[dim]);
  const Rule::Term before = rule.free(x.slice(0, dim));
  const Rule::Term index = rule.free(call.shapes[1]);
  const Rule::Term after = rule.free(x.slice(dim + 1, x.size()));
  rule.operand(spliced(before, {indexed}, after)).operand(index);
  return rule.result(spliced(before, index, after), call.dtypes[0])
      .rearranges({0})
      .work(16.0 / static_cast<double>(std::max<int64_t>(x[dim], 1)));
}

Rule put_rule(const Signature& call) {
  const Shape& source = call.shapes[2];
  const auto dim = static_cast<int>(call.attributes[0]);
  const int64_t extent = call.shapes[0][0];
  Rule rule;
  const Rule::Factor indexed = rule.free(extent);
  const Rule::Term before = rule.free(source.slice(0, dim));
  Rule::Term index;
  for (const int64_t size : call.shapes[1]) index.emplace_back(rule.reduced(size));
  const Rule::Term after = rule.free(source.slice(dim + call.shapes[1].size(), source.size()));
  rule.operand({indexed}).pin(0).operand(index).operand(spliced(before, index, after));
  return rule.result(spliced(before, {indexed}, after), call.dtypes[2])
      .allow_complex()
      .linear_in({2})
      .work(16.0 / static_cast<double>(std::max<int64_t>(extent, 1)));
}

// The index is whole, since only a rank that sees all of it knows which is the last.
Rule write_rule(const Signature& call) {
  const Shape& x = call.shapes[0];
  const auto dim = static_cast<int>(call.attributes[0]);
  Rule rule;
  const Rule::Factor indexed = rule.free(x[dim]);
  const Rule::Term before = rule.free(x.slice(0, dim));
  const Rule::Term index = with_whole_dims(rule, call.shapes[1], all_dims(call.shapes[1].size()));
  const Rule::Term after = rule.free(x.slice(dim + 1, x.size()));
  const Rule::Term target = spliced(before, {indexed}, after);
  rule.operand(target).updates(0).operand(index).operand(spliced(before, index, after));
  return rule.result(target, call.dtypes[0])
      .rearranges({0, 2})
      .work(16.0 / static_cast<double>(std::max<int64_t>(x[dim], 1)));
}

/// The positions of the indices in this rank's part of the indexed dim, as a row along `dim`.
Tensor positions(std::string_view op, const Call& call, int64_t extent, int dim, int ndim) {
  return local::locate(op, call[1], call.indices(0), extent)
      .reshape(with_extent(Shape::filled(ndim, 1), dim, call[1].numel()));
}

struct Lookup {
  /// The op that the user called.
  std::string_view op;
  int dim;
  /// An index that gets no gradient.
  std::optional<int64_t> frozen = {};

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dim", dim);
    if (frozen) writer.for_kernel("padding_idx", *frozen);
  }
};

DTensor take(std::string_view op, const DTensor& x, int dim, const DTensor& index,
             std::optional<int64_t> frozen = {});

/// Adds slices into zeros, whose indexed dim is as long as the first operand and cut like it.
const BuiltIn<Lookup> kPut({
    .name = "index_add",
    .rule = put_rule,
    .kernel =
        [](const Call& call, const Lookup& a) {
          Tensor out = Tensor::zeros(call.shape(), call.dtype(), call.device());
          local::scatter(
              out, a.dim, positions(a.op, call, call.signature().shapes[0][0], a.dim, out.ndim()),
              call[2].reshape(with_extent(out.shape(), a.dim, call[1].numel())), ReduceOp::sum);
          return out;
        },
    .gradient = [](const OpBackward& backward, const Lookup& a) -> Gradients {
      return {{}, {}, take(a.op, backward.grad(), a.dim, backward.operand(1))};
    },
    .uses = {{.operands = {1}}},
});

const BuiltIn<Lookup> kTake({
    .name = "index_select",
    .rule = take_rule,
    .kernel =
        [](const Call& call, const Lookup& a) {
          const Shape& shape = call.signature().shapes[0];
          return local::gather(call[0], a.dim,
                               positions(a.op, call, shape[a.dim], a.dim, shape.size()))
              .reshape(call.shape());
        },
    .gradient = [](const OpBackward& backward, const Lookup& a) -> Gradients {
      const DTensor index = backward.operand(1);
      const DTensor g =
          a.frozen ? where(unsqueeze(index == *a.frozen, -1), 0, backward.grad()) : backward.grad();
      return {kPut({like(backward.like(0), a.dim), index, g}, {a.op, a.dim}), {}};
    },
    .uses = {{.operands = {1}}},
});

const BuiltIn<Lookup> kWrite({
    .name = "index_put_",
    .rule = write_rule,
    .kernel =
        [](const Call& call, const Lookup& a) {
          const Shape& shape = call.signature().shapes[0];
          const Tensor at = positions(a.op, call, shape[a.dim], a.dim, shape.size());
          const Tensor slices = call[2].reshape(with_extent(call.shape(), a.dim, call[1].numel()));
          Tensor& target = call.target();
          local::scatter(target, a.dim, at, slices);
          return target;
        },
    .gradient = [](const OpBackward& backward, const Lookup& a) -> Gradients {
      const DTensor& g = backward.grad();
      const DTensor index = backward.operand(1);
      const DTensor written = take(a.op, g, a.dim, index);
      Gradients grads(3);
      if (backward.needs(0)) grads[0] = kWrite({g, index, zeros_like(written)}, a);
      if (backward.needs(2)) {
        const DTensor turn = reshape(arange(index.numel(), index.mesh()), index.shape());
        const DTensor last = kWrite({arange_like(g, a.dim), index, turn}, {a.op, 0});
        DTensor counts = take(a.op, last, 0, index) == turn;
        for (int dim = a.dim + 1; dim < g.ndim(); ++dim) counts = unsqueeze(counts, -1);
        grads[2] = where(counts, written, 0);
      }
      return grads;
    },
    .uses = {{.operands = {1}}},
});

DTensor take(std::string_view op, const DTensor& x, int dim, const DTensor& index,
             std::optional<int64_t> frozen) {
  const Composition steps(op);
  require_indices(op, index);
  return kTake({x, index}, {op, dim, frozen});
}

DTensor as_row(std::string_view op, const DTensor& index) {
  require_indices(op, index);
  if (index.ndim() > 1) {
    fail("{}: the index has the shape {}; it must have one dim", op, index.shape());
  }
  return index.ndim() == 1 ? index : unsqueeze(index, 0);
}

}  // namespace

std::optional<int64_t> detail::check_table(std::string_view op, const DTensor& weight,
                                           std::optional<int64_t> padding_idx) {
  if (weight.ndim() != 2) {
    fail("{}: the weight has the shape {}; it must be [rows, width]", op, weight.shape());
  }
  const int64_t rows = weight.shape()[0];
  if (padding_idx && (*padding_idx < -rows || *padding_idx >= rows)) {
    fail("{}: padding_idx is {}, but there are {} rows", op, *padding_idx, rows);
  }
  return padding_idx && *padding_idx < 0 ? *padding_idx + rows : padding_idx;
}

DTensor detail::take_slices(std::string_view op, const DTensor& x, int dim, const DTensor& index) {
  return take(op, x, dim, index);
}

DTensor detail::add_slices(std::string_view op, const DTensor& x, int dim, const DTensor& index,
                           const DTensor& slices) {
  return kPut({like(x, dim), index, slices}, {op, dim});
}

void detail::write_slices(std::string_view op, DTensor& x, int dim, const DTensor& index,
                          const DTensor& slices) {
  const DTensor at = brought_to_target(op, x, index);
  const DTensor values = brought_to_target(op, x, slices);
  // A capture that refuses the target must do so before it is written to.
  assign(x, current_capture() ? kWrite({x, at, values}, {op, dim})
                              : kWrite.in_place({x, at, values}, {op, dim}));
}

DTensor embedding(const DTensor& indices, const DTensor& weight, const LookupOptions& options) {
  const std::optional<int64_t> frozen = check_table("embedding", weight, options.padding_idx);
  if (options.sparse) return sparse_embedding(indices, weight, frozen);
  return take("embedding", weight, 0, indices, frozen);
}

DTensor index_select(const DTensor& x, int dim, const DTensor& index) {
  return take("index_select", x, wrap_dim("index_select", dim, x.ndim()),
              as_row("index_select", index));
}

DTensor index_add(const DTensor& x, int dim, const DTensor& index, const DTensor& source) {
  const Composition steps("index_add");
  dim = wrap_dim("index_add", dim, x.ndim());
  const DTensor row = as_row("index_add", index);
  const Shape wanted = with_extent(x.shape(), dim, row.numel());
  if (source.shape() != wanted || source.dtype() != x.dtype()) {
    fail("index_add: the source is {}{}, but the tensor and the index call for {}{}",
         source.dtype(), source.shape(), x.dtype(), wanted);
  }
  return x + add_slices("index_add", x, dim, row, source);
}

DTensor one_hot(const DTensor& indices, int64_t classes) {
  const Composition steps("one_hot");
  require_indices("one_hot", indices);
  if (classes < 1) fail("one_hot: {} classes; give 1 or more", classes);
  const DTensor known = with_nothing_pending(indices);
  check_range("one_hot", known, classes);
  return to(unsqueeze(known, -1) == arange(classes, indices.mesh()), DType::int64);
}

DTensor bincount(const DTensor& values, const BincountOptions& options) {
  const Composition steps("bincount");
  const DTensor index =
      as_row("bincount", values.dtype() == DType::uint8 ? to(values, DType::int64) : values);
  if (options.minlength < 0) fail("bincount: minlength is {}; give 0 or more", options.minlength);
  const DTensor weights =
      options.weights.defined() ? options.weights : ones_like(index, {.dtype = DType::int64});
  if (weights.shape() != index.shape()) {
    fail("bincount: {} weights for {} values", weights.shape(), index.shape());
  }
  refuse_capture("bincount", "its shape depends on values; use index_add on zeros");
  // A rank outside the mesh cannot know the largest value, and has no use for it.
  const bool looks = index.numel() > 0 && index.mesh().is_member();
  const int64_t largest = looks ? amax(index).item<int64_t>() : -1;
  check_shape("bincount", {std::max<int64_t>(largest, 0)});
  const Layout bins =
      Layout::replicated({std::max(largest + 1, options.minlength)}, index.mesh().shape());
  return kPut({like(index.mesh(), bins), index, weights}, {"bincount", 0});
}

}  // namespace tessera
