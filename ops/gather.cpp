// Picking single elements by index.

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/scattering.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/in_place.h"
#include "tessera/ops/indexing.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/slicing.h"
#include "tessera/ops/unary.h"

namespace tessera {

using namespace detail;

namespace {

/// The terms of the indexed tensor and of the index, which differ in the dim that the attribute
/// names. Factor 0 is the indexed dim.
struct Terms {
  Terms(Rule& rule, const Signature& call, Rule::Factor indexed, Rule::Role picks,
        ReduceOp op = ReduceOp::sum) {
    const Shape& shape = call.shapes[1];
    const auto along = static_cast<int>(call.attributes[0]);
    for (int dim = 0; dim < shape.size(); ++dim) {
      const Rule::Role role = dim == along ? picks : Rule::Role::free;
      index.emplace_back(role == Rule::Role::free    ? rule.free(shape[dim])
                         : role == Rule::Role::whole ? rule.whole(shape[dim])
                                                     : rule.reduced(shape[dim], op));
    }
    tensor = index;
    tensor[along] = indexed;
    // Only one index of the dim is touched for each pick.
    rule.work(16 / static_cast<double>(std::max<int64_t>(rule.extent(indexed), 1)));
  }

  Rule::Term tensor;
  Rule::Term index;
};

Rule gather_rule(const Signature& call) {
  Rule rule;
  const Terms terms(rule, call, rule.reduced(call.shapes[0][static_cast<int>(call.attributes[0])]),
                    Rule::Role::free);
  return rule.operand(terms.tensor)
      .operand(terms.index)
      .result(terms.index, call.dtypes[0])
      .rearranges({0});
}

Rule scatter_reduce_rule(const Signature& call) {
  Rule rule;
  const auto op = attribute_as<ReduceOp>(call, 1);
  const Terms terms(rule, call, rule.free(call.shapes[0][0]), Rule::Role::reduced, op);
  rule.operand({0})
      .pin(0)
      .operand(terms.index)
      .operand(terms.index)
      .result(terms.tensor, call.dtypes[2]);
  return op == ReduceOp::sum ? rule.linear_in({2}).allow_complex() : rule;
}

// The picks are whole, since only a rank that sees them all knows which is the last.
Rule scatter_rule(const Signature& call) {
  Rule rule;
  const Terms terms(rule, call, rule.free(call.shapes[0][static_cast<int>(call.attributes[0])]),
                    Rule::Role::whole);
  return rule.operand(terms.tensor)
      .operand(terms.index)
      .operand(terms.index)
      .result(terms.tensor, call.dtypes[0])
      .rearranges({0, 2});
}

/// As in PyTorch, the index may be smaller than a tensor, and then covers its leading part.
DTensor leading_part(std::string_view op, const DTensor& x, const DTensor& index, int except = -1) {
  DTensor part = x;
  for (int dim = 0; dim < std::max(x.ndim(), index.ndim()); ++dim) {
    if (x.ndim() != index.ndim() || (dim != except && index.shape()[dim] > x.shape()[dim])) {
      fail("{}: an index of shape {} does not fit into a tensor of shape {}", op, index.shape(),
           x.shape());
    }
    if (dim != except && index.shape()[dim] < x.shape()[dim]) {
      part = narrow(part, dim, 0, index.shape()[dim]);
    }
  }
  return part;
}

/// `gather`, with zeros for the picks that a later one of the same index overwrites in `scatter`.
DTensor gather_last(const DTensor& x, int dim, const DTensor& index) {
  const DTensor turn = expand(along(arange_like(index, dim), dim, x.ndim()), index.shape());
  const DTensor last = scatter(zeros_like(x, {.dtype = DType::int64}), dim, index, turn);
  return where(gather(last, dim, index) == turn, gather(x, dim, index), 0);
}

/// The positions of the indices, which are operand 1, in this rank's part of the indexed dim.
Tensor positions(const Call& call, int dim) {
  const Signature& whole = call.signature();
  return local::locate(whole.op, call[1], call.indices(0), whole.shapes[0][dim]);
}

const BuiltIn<Along> kGather({
    .name = "gather",
    .rule = gather_rule,
    .kernel = [](const Call& call,
                 const Along& a) { return local::gather(call[0], a.dim, positions(call, a.dim)); },
    .gradient = [](const OpBackward& backward, const Along& a) -> Gradients {
      return {scatter_into_zeros(like(backward.like(0), a.dim), a.dim, backward.operand(1),
                                 backward.grad()),
              {}};
    },
    .uses = {{.operands = {1}}},
});

struct Combining {
  int dim;
  ReduceOp op;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dim", dim);
    writer.for_rule("op", op);
  }
};

/// An op that combines elements by their index, starting from identities. The indexed dim is as
/// long as the first operand, and cut like it.
OpDefinition<Combining>::Parts combining_op(std::string_view name,
                                            Gradients (*gradient)(const OpBackward&,
                                                                  const Combining&),
                                            GradientUses uses) {
  return {
      .name = name,
      .rule = scatter_reduce_rule,
      .kernel =
          [](const Call& call, const Combining& a) {
            Tensor out = Tensor::full(call.shape(), local::identity(a.op, call.dtype()),
                                      call.dtype(), call.device());
            local::scatter(out, a.dim, positions(call, 0), call[2], a.op);
            return out;
          },
      .gradient = gradient,
      .uses = {std::move(uses)},
  };
}

const BuiltIn<Combining> kScatterAdd(
    combining_op("scatter_add",
                 [](const OpBackward& backward, const Combining& a) -> Gradients {
                   return {{}, {}, gather(backward.grad(), a.dim, backward.operand(1))};
                 },
                 {.operands = {1}}));

/// Its gradient is that of a product without zeros. Extremes are taken without a history.
const BuiltIn<Combining> kScatterReduce(
    combining_op("scatter_reduce",
                 [](const OpBackward& backward, const Combining& a) -> Gradients {
                   return {{},
                           {},
                           gather(backward.grad() * backward.result(), a.dim, backward.operand(1)) /
                               backward.operand(2)};
                 },
                 {.operands = {1, 2}, .results = {0}}));

const BuiltIn<Along> kScatter({
    .name = "scatter",
    .rule = scatter_rule,
    .kernel =
        [](const Call& call, const Along& a) {
          Tensor out = call[0];
          local::scatter(out, a.dim, positions(call, a.dim), call[2]);
          return out;
        },
    .gradient = [](const OpBackward& backward, const Along& a) -> Gradients {
      const DTensor index = backward.operand(1);
      return {backward.needs(0) ? scatter(backward.grad(), a.dim, index, 0) : DTensor(),
              {},
              backward.needs(2) ? gather_last(backward.grad(), a.dim, index) : DTensor()};
    },
    .uses = {{.operands = {1}}},
});

}  // namespace

DTensor detail::scatter_into_zeros(const DTensor& like, int dim, const DTensor& index,
                                   const DTensor& source) {
  return kScatterAdd({like, index, source}, {dim, ReduceOp::sum});
}

DTensor detail::scattered(const DTensor& x, int dim, const DTensor& index, const DTensor& source,
                          ReduceOp op) {
  DTensor terms = (op == ReduceOp::sum ? kScatterAdd : kScatterReduce)(
      {like(x, dim), index, source}, {dim, op});
  for (int other = 0; other < x.ndim(); ++other) {
    if (const int64_t missing = x.shape()[other] - terms.shape()[other]) {
      terms = pad(terms, other, 0, missing, local::identity(op, source.dtype()));
    }
  }
  return terms;
}

DTensor detail::source_for(std::string_view op, const DTensor& x, int dim, const DTensor& index,
                           const DTensor& source) {
  require_indices(op, index);
  leading_part(op, x, index, dim);
  if (source.dtype() != x.dtype()) {
    fail("{}: the source is {}, but the tensor {}; convert with to()", op, source.dtype(),
         x.dtype());
  }
  return leading_part(op, source, index);
}

DTensor gather(const DTensor& x, int dim, const DTensor& index) {
  dim = wrap_dim("gather", dim, x.ndim());
  require_indices("gather", index);
  return kGather({leading_part("gather", x, index, dim), index}, {dim});
}

DTensor scatter_add(const DTensor& x, int dim, const DTensor& index, const DTensor& source) {
  const Composition steps("scatter_add");
  dim = wrap_dim("scatter_add", dim, x.ndim());
  return x +
         scattered(x, dim, index, source_for("scatter_add", x, dim, index, source), ReduceOp::sum);
}

DTensor scatter(const DTensor& x, int dim, const DTensor& index, const TensorOrScalar& source) {
  dim = wrap_dim("scatter", dim, x.ndim());
  if (!source.tensor()) require_fits("scatter", source.scalar(), x.dtype());
  const DTensor values = source_for(
      "scatter", x, dim, index,
      source.tensor() ? *source.tensor() : full_like(index, source.scalar(), {.dtype = x.dtype()}));
  for (int other = 0; other < x.ndim(); ++other) {
    if (other == dim || index.shape()[other] == x.shape()[other]) continue;
    DTensor y = to(x, x.dtype());
    return write_slice_(y, scatter(narrow(x, other, 0, index.shape()[other]), dim, index, values),
                        other, 0);
  }
  return kScatter({x, index, values}, {dim});
}

}  // namespace tessera
