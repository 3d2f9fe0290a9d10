#include "tessera/ops/detail/sliding.h"

namespace tessera::detail {
namespace {

/// The taps are the results of a gather, and the operands of its transpose.
template <bool gathers>
Rule taps_rule(const Signature& call) {
  const Attributes& a = call.attributes;
  const auto dim = static_cast<int>(a[0]);
  const Rule::Sliding window{a[2], a[3], a[4], a[5], a[6], static_cast<PadMode>(a[7])};
  Rule rule;
  const Rule::Term tap = rule.free(with_extent(call.shapes[0], dim, a[1]));
  Rule::Term slid = tap;
  slid[dim] = Rule::Dim::sliding(dim, window);
  for (int64_t k = 0; k < window.size; ++k)
    gathers ? rule.result(tap, call.dtypes[0]) : rule.operand(tap);
  return (gathers ? rule.operand(slid) : rule.result(slid, call.dtypes[0])).allow_complex();
}

Tensor tap_in(const Tensor& window, const Taps& a, int64_t k, int64_t count) {
  return window.narrow(a.dim, k * a.window.dilation, count, a.window.stride);
}

const BuiltIn<Taps> kAddTaps({
    .name = "taps_backward",
    .rule = taps_rule<false>,
    .kernel =
        [](const Call& call, const Taps& a) {
          if (a.window.size == 1 && a.window.stride == 1) return call[0];
          Tensor window = Tensor::zeros(call.shape(), call.dtype(), call.device());
          for (int k = 0; k < a.window.size; ++k)
            local::add_into(tap_in(window, a, k, call[k].size(a.dim)), call[k]);
          return window;
        },
    .gradient = [](const OpBackward& backward,
                   const Taps& a) { return taps_of(backward.grad(), a); },
    .uses = uses_nothing(),
});

const BuiltIn<Taps> kTaps({
    .name = "taps",
    .rule = taps_rule<true>,
    .kernel =
        [](const Call& call, const Taps& a) {
          const HaloedOperand x(call, 0);
          const Tensor window = x.read(x.window(), a.fill);
          std::vector<Tensor> taps;
          taps.reserve(a.window.size);
          for (int k = 0; k < a.window.size; ++k)
            taps.push_back(tap_in(window, a, k, call.shape()[a.dim]));
          return taps;
        },
    .gradient = [](const OpBackward& backward, const Taps& a) -> Gradients {
      return {kAddTaps(backward.grads(), {a.dim, a.window, a.count})};
    },
    .uses = uses_nothing(),
});

}  // namespace

void Taps::describe(AttributeWriter& writer) const {
  writer.for_rule("dim", dim);
  writer.for_rule("count", count);
  writer.for_rule("extent", window.extent);
  writer.for_rule("size", window.size);
  writer.for_rule("stride", window.stride);
  writer.for_rule("dilation", window.dilation);
  writer.for_rule("padding", window.padding);
  writer.for_rule("edge", window.edge);
  writer.for_kernel("fill", fill);
}

Tensors taps_of(const DTensor& x, const Taps& taps) { return kTaps.apply({x}, taps); }

}  // namespace tessera::detail
