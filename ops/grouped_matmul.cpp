#include "tessera/ops/detail/support.h"
#include "tessera/ops/linalg.h"
#include "tessera/ops/shapes.h"
#include "tessera/tensor/detail/local_groups.h"

namespace tessera {
namespace {

using namespace detail;

/// The factors of both rules.
enum GroupFactor : uint8_t { kRowFactor, kInFactor, kOutFactor, kGroupFactor };

/// A rank answers for the groups whose weights it has, and with zeros for the others.
Rule grouped_rule(const Signature& call) {
  const Shape& x = call.shapes[0];
  const Shape& weights = call.shapes[1];
  const Shape& sizes = call.shapes[2];
  if (x.size() != 2 || weights.size() != 3 || x[1] != weights[1] || sizes != Shape{weights[0]}) {
    fail(
        "grouped_matmul: the shapes are {}, {} and {}; they must be [rows, k], [groups, k, n] and "
        "[groups]",
        x, weights, sizes);
  }
  Rule rule;
  rule.free(x[0]);
  rule.reduced(x[1]);
  rule.free(weights[2]);
  rule.reduced(weights[0]);
  rule.operand({kRowFactor, kInFactor}).operand({kGroupFactor, kInFactor, kOutFactor});
  rule.operand({rule.whole(sizes[0])});
  const auto groups = static_cast<double>(std::max<int64_t>(sizes[0], 1));
  return rule.result({kRowFactor, kOutFactor}, promote_types(call.dtypes[0], call.dtypes[1]))
      .work(2 / groups / groups);
}

/// Of the rows, their gradient, the sizes, and a vector that is cut like the groups.
Rule grouped_outer_rule(const Signature& call) {
  Rule rule;
  rule.reduced(call.shapes[0][0]);
  rule.free(call.shapes[0][1]);
  rule.free(call.shapes[1][1]);
  rule.free(call.shapes[2][0]);
  rule.operand({kRowFactor, kInFactor}).operand({kRowFactor, kOutFactor});
  rule.operand({rule.whole(call.shapes[2][0])}).operand({kGroupFactor}).pin(3);
  const auto groups = static_cast<double>(std::max<int64_t>(call.shapes[2][0], 1));
  return rule
      .result({kGroupFactor, kInFactor, kOutFactor}, promote_types(call.dtypes[0], call.dtypes[1]))
      .work(2 / groups / groups);
}

std::vector<int64_t> checked_sizes(const Tensor& given, int64_t rows) {
  if (given.device() == Device::meta) return local::assume_even_load(rows, given.numel());
  std::vector<int64_t> sizes = given.to_vector<int64_t>();
  int64_t total = 0;
  for (const int64_t size : sizes) {
    if (size < 0 || size > rows)
      fail("grouped_matmul: a group has the size {}; it must be from 0 to the {} rows", size, rows);
    total += size;
  }
  if (total != rows) {
    fail("grouped_matmul: the sizes add up to {}, but there are {} rows; put each row in a group",
         total, rows);
  }
  return sizes;
}

/// The groups that this rank has both the matrix and some rows of, by their positions in its
/// shards.
std::vector<local::RowGroup> held_groups(const Call& call) {
  const std::vector<int64_t> sizes = checked_sizes(call[2], call.signature().shapes[0][0]);
  const Runs rows = call.indices(kRowFactor);
  const Runs matrices = call.indices(kGroupFactor);
  std::vector<local::RowGroup> groups;
  Run all_rows;
  Run own_rows;
  int64_t matrix = 0;
  for (int64_t group = 0; group < std::ssize(sizes); ++group) {
    all_rows = {all_rows.end, all_rows.end + sizes[group]};
    own_rows = {own_rows.end, own_rows.end + rows.within(all_rows).size()};
    if (matrices.within({group, group + 1}).empty()) continue;
    if (own_rows.size() > 0) groups.push_back({own_rows, matrix});
    ++matrix;
  }
  return groups;
}

DTensor multiply_in_groups(const DTensor& x, const DTensor& weights, const DTensor& sizes);

const BuiltIn<> kGroupedOuter({
    .name = "grouped_matmul_backward",
    .rule = grouped_outer_rule,
    .kernel =
        [](const Call& call, NoAttributes) {
          Tensor out = call.empty();
          local::grouped_outer(call[0], call[1], held_groups(call), false, out);
          return out;
        },
    .gradient =
        [](const OpBackward& backward, NoAttributes) {
          const DTensor sizes = backward.operand(2);
          Gradients grads(4);
          if (backward.needs(0)) {
            grads[0] =
                multiply_in_groups(backward.operand(1), transpose(backward.grad(), 1, 2), sizes);
          }
          if (backward.needs(1))
            grads[1] = multiply_in_groups(backward.operand(0), backward.grad(), sizes);
          return grads;
        },
    .uses = {{.operands = {1, 2}}, {.operands = {0, 2}}},
});

const BuiltIn<> kGroupedMatmul({
                                   .name = "grouped_matmul",
                                   .rule = grouped_rule,
                                   .kernel =
                                       [](const Call& call, NoAttributes) {
                                         return local::grouped_matmul(call[0], call[1],
                                                                      held_groups(call));
                                       },
                                   .gradient =
                                       [](const OpBackward& backward, NoAttributes) {
                                         const DTensor& g = backward.grad();
                                         const DTensor sizes = backward.operand(2);
                                         Gradients grads(3);
                                         if (backward.needs(0))
                                           grads[0] = multiply_in_groups(
                                               g, transpose(backward.operand(1), 1, 2), sizes);
                                         if (backward.needs(1))
                                           grads[1] = kGroupedOuter({backward.operand(0), g, sizes,
                                                                     like(backward.like(1), 0)});
                                         return grads;
                                       },
                                   .uses = {{.operands = {1, 2}}, {.operands = {0, 2}}},
                               },
                               {.is_product = true});

DTensor multiply_in_groups(const DTensor& x, const DTensor& weights, const DTensor& sizes) {
  return kGroupedMatmul({x, weights, sizes});
}

}  // namespace

DTensor grouped_matmul(const DTensor& x, const DTensor& weights, const DTensor& sizes) {
  require_weights_for("grouped_matmul", x, weights);
  if (sizes.dtype() != DType::int64 && sizes.dtype() != DType::int32)
    fail("grouped_matmul: the sizes are {}; convert them to int64 with to()", sizes.dtype());
  return multiply_in_groups(x, weights, sizes);
}

}  // namespace tessera
