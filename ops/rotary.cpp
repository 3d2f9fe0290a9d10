#include "tessera/ops/rotary.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/slicing.h"
#include "tessera/ops/unary.h"
#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera {
namespace {

using namespace detail;

constexpr std::string_view kRotaryName = "rotary_embedding";

Rule rotation_rule(const Signature& call) {
  const Shape& shape = call.shapes[0];
  Rule rule;
  Rule::Term term = rule.free(shape.slice(0, shape.size() - 1));
  Rule::Term half = term;
  term.emplace_back(rule.whole(shape.back()));
  half.emplace_back(rule.whole(shape.back() / 2));
  rule.operand(term);
  for (const int angles : {1, 2}) rule.operand(rule.broadcast(half, call.shapes[angles]));
  return rule.result(term, call.dtypes[0]).work(32 / static_cast<double>(shape.back() + 1));
}

/// `shard` broadcast to `shape`, as the four dims of dense rows that the kernel takes.
Tensor as_four_dims(const Tensor& shard, const Shape& shape) {
  Shape four = shape;
  while (four.size() < 4) four.insert(0, 1);
  for (; four.size() > 4; four.erase(0)) four[1] *= four[0];
  const Tensor rows = shard.expand(shape).reshape(four);
  return rows.strides()[3] == 1 ? rows : rows.clone();
}

/// The dims of `shard` from the slowest to the fastest in memory, but with the last one last.
Dims memory_order(const Tensor& shard) {
  Dims order = all_dims(shard.ndim());
  if (shard.ndim() <= 4) {
    std::sort(order.begin(), order.end() - 1, [&](int a, int b) {
      return std::pair(-shard.strides()[a], a) < std::pair(-shard.strides()[b], b);
    });
  }
  return order;
}

struct Turning {
  /// The orders in which the dims of the result and of the gradient lie in memory. They change no
  /// value. The gradient's is that of x, so that undoing the views that made x copies nothing.
  Dims result;
  Dims gradient;
  /// By the opposite angles, as the gradient turns.
  bool backwards = false;

  void describe(AttributeWriter& writer) const {
    if (backwards) writer.for_kernel("backwards", backwards);
  }
};

OpShards rotation_kernel(const Call& call, const Turning& turning) {
  const Shape& shape = call.shape();
  Dims back;
  for (int dim = 0; dim < shape.size(); ++dim) back.push_back(turning.result.find(dim));
  Tensor out =
      Tensor::empty(pick(shape, turning.result), call.dtype(), call.device()).permute(back);
  if (const auto* run = kernels(out)) {
    const Shape half = with_extent(shape, shape.size() - 1, shape.back() / 2);
    const DType dtype = compute_type(call.dtype());
    run->fused().rotate(as_four_dims(call[0], shape), as_four_dims(call[1].to(dtype), half),
                        as_four_dims(call[2].to(dtype), half), turning.backwards,
                        as_four_dims(out, shape));
  }
  return out;
}

std::pair<DTensor, DTensor> halves(const DTensor& x) {
  const DTensor wide = as_type(x, compute_type(x.dtype()));
  const int64_t half = x.size(-1) / 2;
  return {narrow(wide, -1, 0, half), narrow(wide, -1, half, half)};
}

const BuiltIn<Turning> kRotate({
    .name = kRotaryName,
    .rule = rotation_rule,
    .kernel = rotation_kernel,
    .gradient =
        [](const OpBackward& backward, const Turning& turning) {
          Gradients gradients(3);
          if (backward.needs(0)) {
            gradients[0] = kRotate({backward.grad(), backward.operand(1), backward.operand(2)},
                                   {turning.gradient, turning.result, !turning.backwards});
          }
          if (!backward.needs(1) && !backward.needs(2)) return gradients;
          const auto [a, b] = halves(backward.operand(0));
          const auto [of_a, of_b] = halves(backward.grad());
          gradients[1] = of_a * a + of_b * b;
          gradients[2] = turning.backwards ? of_a * b - of_b * a : of_b * a - of_a * b;
          return gradients;
        },
    .uses = {{.operands = {1, 2}}, {.operands = {0}}},
    .composition = [](const Tensors& x, const Turning& turning) -> Tensors {
      const auto [a, b] = halves(x[0]);
      const DTensor c = as_type(x[1], a.dtype());
      const DTensor s = as_type(turning.backwards ? -x[2] : x[2], a.dtype());
      return {as_type(cat({a * c - b * s, b * c + a * s}, -1), x[0].dtype())};
    },
});

}  // namespace

DTensor rotary_embedding(const DTensor& x, const DTensor& cosines, const DTensor& sines) {
  const Composition steps(kRotaryName);
  require_floating(kRotaryName, x);
  if (x.ndim() == 0 || x.size(-1) % 2 != 0) {
    fail("{}: the shape is {}; the last dim must be even", kRotaryName, x.shape());
  }
  const Shape half = with_extent(x.shape(), x.ndim() - 1, x.size(-1) / 2);
  for (const DTensor* angles : {&cosines, &sines}) {
    require_floating(kRotaryName, *angles);
    if (broadcast_shapes(kRotaryName, half, angles->shape()) != half) {
      fail("{}: cosines and sines must broadcast to {}, half of the last dim, which {} does not",
           kRotaryName, half, angles->shape());
    }
  }
  return kRotate({x, cosines, sines}, {all_dims(x.ndim()), memory_order(state_of(x).shard)});
}

}  // namespace tessera
