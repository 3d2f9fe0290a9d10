#include "tessera/ops/embedding_bag.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/row_gradient.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/lookup.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/indexing.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/slicing.h"
#include "tessera/ops/sorting.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;
using Mode = Bags::Mode;

/// The operands of the ops here. Where each row of the indices is a bag, the starts and the ends
/// only stand for the bags' dim.
enum BagOperand : uint8_t { kTable, kIndices, kStarts, kEnds, kWeightsOrMaxima };

struct Bagging {
  std::string_view op;
  Mode mode = Mode::sum;
  bool sparse = false;
  /// An index that is skipped, or in a look-up of single rows only gets no gradient.
  std::optional<int64_t> padding = {};
  bool reads_padding = false;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("mode", mode);
    writer.for_rule("sparse", sparse);
    if (padding) writer.for_kernel("padding_idx", *padding);
  }
};

/// Describes the operands after the table, apart from a last one with a row for each bag, and gives
/// the term of that. Factor 0 is the table's rows, and 1 its width.
Rule::Term describe_bags(Rule& rule, const Signature& call, Rule::Factor bags, bool has_weights) {
  const Shape& indices = call.shapes[kIndices];
  const Rule::Factor picks = rule.whole(indices.back());
  const Rule::Term term = indices.size() == 2 ? Rule::Term{bags, picks} : Rule::Term{picks};
  rule.operand(term).operand({bags}).operand({bags});
  if (has_weights) rule.operand(term);
  // Each index reaches one row and one bag.
  const int64_t unreached = rule.extent(0) * (indices.size() == 2 ? 1 : rule.extent(bags));
  rule.work(16.0 / static_cast<double>(std::max<int64_t>(unreached, 1)));
  return {bags, 1};
}

Rule bag_rule(const Signature& call) {
  const auto mode = attribute_as<Mode>(call, 0);
  Rule rule;
  rule.reduced(call.shapes[kTable][0], mode == Mode::sum   ? ReduceOp::sum
                                       : mode == Mode::max ? ReduceOp::max
                                                           : ReduceOp::min);
  rule.free(call.shapes[kTable][1]);
  const Rule::Term result =
      describe_bags(rule.operand({0, 1}), call, rule.free(call.shapes[kStarts][0]),
                    mode == Mode::sum && call.shapes.size() > kWeightsOrMaxima);
  if (mode != Mode::place_of_max) return rule.result(result, call.dtypes[kTable]);
  return rule.operand(result).result(result, DType::int64);
}

// For a sparse gradient the bags are whole: they are gathered, and no table needs to be summed.
Rule spread_rule(const Signature& call) {
  const int64_t bags = call.shapes[kStarts][0];
  Rule rule;
  rule.free(call.shapes[kTable][0]);
  rule.free(call.shapes.back()[1]);
  const Rule::Factor factor = call.attributes[1] != 0 ? rule.whole(bags) : rule.reduced(bags);
  const Rule::Term rows = describe_bags(rule.operand({0}).pin(0), call, factor,
                                        call.shapes.size() > kWeightsOrMaxima + 1);
  return rule.operand(rows).result({0, 1}, call.dtypes.back());
}

/// The kernel's description of shards, of which `rows` holds these rows of the table.
Bags local_bags(const Bagging& a, const std::vector<Tensor>& shards, const Runs& rows,
                int64_t extent) {
  const Tensor& indices = shards[kIndices];
  Bags bags{a.mode, shards[kTable], local::locate(a.op, indices, rows, extent), shards[kStarts],
            shards[kEnds]};
  if (a.padding && !a.reads_padding) {
    const Tensor counts = local::map(MapOp::ne, indices.to(DType::int64), *a.padding);
    const Tensor skipped = Tensor::full({}, -1, DType::int64);
    bags.positions = local::map(MapOp::where, DType::int64, {&counts, &bags.positions, &skipped});
  }
  bags.positions = bags.positions.reshape({indices.numel()});
  if (indices.ndim() == 2) {
    bags.starts =
        local::map(MapOp::mul, local::iota(indices.size(0), indices.device()), indices.size(1));
    bags.ends = local::map(MapOp::add, bags.starts, indices.size(1));
  }
  if (shards.size() > kWeightsOrMaxima) {
    const Tensor& last = shards[kWeightsOrMaxima];
    a.mode == Mode::sum ? bags.weights = last.reshape({last.numel()}) : bags.maxima = last;
  }
  return bags;
}

std::vector<Tensor> shards_of(const Call& call) {
  std::vector<Tensor> shards(call.signature().shapes.size());
  for (int i = 0; i < std::ssize(shards); ++i) shards[i] = call[i];
  return shards;
}

/// The first `count` operands, of which the first is replaced.
Tensors operands_with(const DTensor& first, const OpBackward& backward, int count) {
  Tensors operands = {first};
  for (int i = kIndices; i < count; ++i) operands.push_back(backward.operand(i));
  return operands;
}

/// For each index, the dot product of its row of `table` and its bag's row of `by_bag`.
DTensor gradient_of_weights(const OpBackward& backward, const Bagging& a, const DTensor& table,
                            const DTensor& by_bag) {
  const DTensor indices = backward.operand(kIndices);
  const DTensor of_bag = indices.ndim() == 2
                             ? unsqueeze(by_bag, 1)
                             : take_slices(a.op, by_bag, 0,
                                           searchsorted(backward.operand(kEnds),
                                                        arange_like(indices, 0), {.right = true}));
  const DTensor products = sum(take_slices(a.op, table, 0, indices) * of_bag, -1);
  return a.padding ? where(indices == *a.padding, 0, products) : products;
}

/// Gives a table's gradient to its leaf as a list of rows. The first of `operands` is the gradient
/// of the bags.
void add_to_leaf(Node& leaf, const Tensors& operands, const Bagging& a) {
  // A table on a slice of the mesh counts as replicated along the other dims.
  const DeviceMesh& mesh = operands[kTable].mesh();
  const Node::Result& table = leaf.results[0];
  const Layout layout = table.mesh == mesh ? table.layout : lift(table.layout, table.mesh, mesh);
  std::vector<Tensor> shards;
  for (const DTensor& x : operands) {
    Layout whole = Layout::replicated(x.shape(), mesh.shape());
    if (shards.empty()) whole = with_dim(whole, 1, layout.dims()[1], {});
    // Where rows are bags, the starts and the ends have no values to move.
    const bool is_unused =
        operands[kIndices].ndim() == 2 && (shards.size() == kStarts || shards.size() == kEnds);
    shards.push_back(is_unused ? Tensor() : shard_in(a.op, lifted(x, mesh), whole));
  }
  add_rows(leaf, local::spread_bags(local_bags(
                     a, shards, layout.dims()[0].indices(grid_of(mesh).at), layout.shape()[0])));
}

DTensor reduce_bags(const Tensors& operands, const Bagging& a);

/// The transpose of the sum. Its first operand is cut like the table's rows, and its last has a row
/// for each bag.
const BuiltIn<Bagging> kSpread({
    .name = "embedding_bag_backward",
    .rule = spread_rule,
    .kernel =
        [](const Call& call, const Bagging& a) {
          std::vector<Tensor> shards = shards_of(call);
          shards[kTable] = shards.back();
          shards.pop_back();
          const Bags bags =
              local_bags(a, shards, call.indices(0), call.signature().shapes[kTable][0]);
          return local::spread_bags(bags, call.shape()[0]).to(call.dtype());
        },
    .gradient =
        [](const OpBackward& backward, const Bagging& a) {
          const int last = backward.operands() - 1;
          Gradients grads(backward.operands());
          if (backward.needs(last))
            grads[last] = reduce_bags(operands_with(backward.grad(), backward, last), a);
          if (last > kWeightsOrMaxima && backward.needs(kWeightsOrMaxima)) {
            grads[kWeightsOrMaxima] =
                gradient_of_weights(backward, a, backward.grad(), backward.operand(last));
          }
          return grads;
        },
});

/// Only a sum is recorded.
Gradients bag_gradient(const OpBackward& backward, const Bagging& attributes) {
  Bagging a = attributes;
  a.reads_padding = false;
  const DTensor& g = backward.grad();
  Gradients grads(backward.operands());
  if (backward.needs(kTable)) {
    Tensors operands = operands_with(g, backward, backward.operands());
    Node* leaf = a.sparse ? leaf_for_rows(backward, kTable) : nullptr;
    if (leaf != nullptr) {
      add_to_leaf(*leaf, operands, a);
    } else {
      operands[kTable] = like(backward.like(kTable), 0);
      operands.push_back(g);
      grads[kTable] = kSpread(operands, a);
    }
  }
  if (backward.operands() > kWeightsOrMaxima && backward.needs(kWeightsOrMaxima)) {
    grads[kWeightsOrMaxima] = gradient_of_weights(backward, a, backward.operand(kTable), g);
  }
  return grads;
}

const BuiltIn<Bagging> kBag({
    .name = "embedding_bag",
    .rule = bag_rule,
    .kernel =
        [](const Call& call, const Bagging& a) {
          const Bags bags =
              local_bags(a, shards_of(call), call.indices(0), call.signature().shapes[kTable][0]);
          return local::reduce_bags(bags).to(call.dtype());
        },
    .gradient = bag_gradient,
    .uses = {{.operands = {kIndices, kStarts, kEnds, kWeightsOrMaxima}},
             {},
             {},
             {},
             {.operands = {kTable, kIndices, kEnds}}},
});

DTensor reduce_bags(const Tensors& operands, const Bagging& a) { return kBag(operands, a); }

/// How many indices each bag has that count, as a column.
DTensor bag_sizes(const Tensors& x, const Bagging& a) {
  const DTensor& indices = x[kIndices];
  if (indices.ndim() == 2) {
    return with_nothing_pending(
        sum(a.padding ? indices != *a.padding : ones_like(indices), 1, {.keepdim = true}));
  }
  if (!a.padding) return unsqueeze(x[kEnds] - x[kStarts], 1);
  const DTensor before = pad(cumsum(indices != *a.padding, 0), 0, 1, 0);
  return unsqueeze(with_nothing_pending(take_slices(a.op, before, 0, x[kEnds]) -
                                        take_slices(a.op, before, 0, x[kStarts])),
                   1);
}

/// As in PyTorch, of equal rows the first gets the gradient.
DTensor bag_maxima(Tensors x, Bagging a) {
  const DTensor table = x[kTable];
  const DTensor& indices = x[kIndices];
  const DTensor is_empty = bag_sizes(x, a) == 0;
  x[kTable] = table.detach();
  a.mode = Mode::max;
  const DTensor maxima = kBag(x, a);
  if (!should_record({table})) return where(is_empty, 0, maxima);
  a.mode = Mode::place_of_max;
  const DTensor place =
      where(is_empty, 0, kBag({x[kTable], indices, x[kStarts], x[kEnds], maxima}, a));
  const DTensor rows =
      indices.ndim() == 2
          ? gather(indices, 1, place)
          : take_slices(a.op, indices, 0, where(is_empty, 0, place + unsqueeze(x[kStarts], 1)));
  return where(is_empty, 0, gather(table, 0, rows));
}

/// The starts and the ends.
std::pair<DTensor, DTensor> bounds_of_bags(const DTensor& offsets, int64_t picks, bool has_last) {
  require_indices("embedding_bag", offsets);
  if (offsets.ndim() != 1 || (has_last && offsets.numel() == 0)) {
    fail("embedding_bag: the offsets have the shape {}; give one for each bag{}", offsets.shape(),
         has_last ? ", and the number of indices" : "");
  }
  const DTensor given = with_nothing_pending(as_type(offsets, DType::int64));
  check_range("embedding_bag (offsets)", given, picks + 1);
  const DTensor bounds = has_last ? given : pad(given, 0, 0, 1, picks);
  const DTensor starts = slice(bounds, 0, 0, -1);
  const DTensor ends = laid_out_like("embedding_bag", slice(bounds, 0, 1, {}), starts);
  refuse_any(starts > ends,
             "embedding_bag: an offset is below the one before it; they must ascend");
  refuse_any(slice(starts, 0, 0, 1) != 0, "embedding_bag: the first offset must be 0");
  if (has_last) {
    refuse_any(slice(bounds, 0, -1, {}) != picks,
               text("embedding_bag: with include_last_offset, the last offset must be the number "
                    "of indices, {}",
                    picks));
  }
  return {starts, ends};
}

void check_options(const DTensor& indices, const DTensor& weight,
                   const EmbeddingBagOptions& options) {
  const DTensor& factors = options.per_sample_weights;
  if (factors.defined() && options.mode != EmbeddingBagMode::sum) {
    fail("embedding_bag: per_sample_weights need the mode sum; set .mode = EmbeddingBagMode::sum");
  }
  if (factors.defined() &&
      (factors.shape() != indices.shape() || factors.dtype() != weight.dtype())) {
    fail("embedding_bag: per_sample_weights are {}{}, but the weight and the indices call for {}{}",
         factors.dtype(), factors.shape(), weight.dtype(), indices.shape());
  }
  if (options.sparse && options.mode == EmbeddingBagMode::max) {
    fail("embedding_bag: the mode max has no sparse gradient; leave sparse unset");
  }
}

}  // namespace

DTensor detail::sparse_embedding(const DTensor& indices, const DTensor& weight,
                                 std::optional<int64_t> padding) {
  const Composition steps("embedding");
  require_indices("embedding", indices);
  require_floating("embedding", weight);
  const DTensor bags = unsqueeze(flatten(indices), 1);
  const DTensor rows =
      kBag({weight, bags, like(bags, 0), like(bags, 0)},
           {.op = "embedding", .sparse = true, .padding = padding, .reads_padding = true});
  return indices.ndim() == 0 ? squeeze(rows, 0) : unflatten(rows, 0, indices.shape());
}

DTensor embedding_bag(const DTensor& indices, const DTensor& weight, const DTensor& offsets,
                      const EmbeddingBagOptions& options) {
  const Composition steps("embedding_bag");
  require_indices("embedding_bag", indices);
  require_floating("embedding_bag", weight);
  const Bagging a{.op = "embedding_bag",
                  .sparse = options.sparse,
                  .padding = check_table("embedding_bag", weight, options.padding_idx)};
  check_options(indices, weight, options);
  if (indices.ndim() != (offsets.defined() ? 1 : 2)) {
    fail(
        "embedding_bag: the indices have the shape {}; give one dim with offsets, or [bags, "
        "indices] without",
        indices.shape());
  }
  Tensors x = {weight, indices, {}, {}};
  if (offsets.defined()) {
    std::tie(x[kStarts], x[kEnds]) =
        bounds_of_bags(offsets, indices.numel(), options.include_last_offset);
  } else {
    x[kStarts] = x[kEnds] = like(indices, 0);
  }
  if (options.per_sample_weights.defined()) x.push_back(options.per_sample_weights);
  if (x[kStarts].numel() == 0 && offsets.defined()) {
    // With no bag, no index is in one.
    for (size_t i = kIndices; i < x.size(); ++i) x[i] = narrow(x[i], 0, 0, 0);
  }
  if (options.mode == EmbeddingBagMode::sum || x[kIndices].numel() == 0) return kBag(x, a);
  if (options.mode == EmbeddingBagMode::max) return bag_maxima(x, a);
  return kBag(x, a) / maximum(bag_sizes(x, a), 1);
}

DTensor embedding_bag(const DTensor& indices, const DTensor& weight,
                      const EmbeddingBagOptions& options) {
  return embedding_bag(indices, weight, DTensor(), options);
}

}  // namespace tessera
