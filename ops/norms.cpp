#include "tessera/ops/norms.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/detail/reducing.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/unary.h"
#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera {
namespace {

using namespace detail;

/// Operands with the dims of x come first, and `width` describes the others.
Rule::Term describe_operands(Rule& rule, const Signature& call, int like_x, bool sums_rows) {
  const Shape& shape = call.shapes[0];
  Rule::Term term;
  for (const int64_t extent : shape.slice(0, shape.size() - 1)) {
    term.emplace_back(sums_rows ? rule.reduced(extent) : rule.free(extent));
  }
  term.emplace_back(rule.whole(shape.back()));
  for (int i = 0; i < std::ssize(call.shapes); ++i) {
    rule.operand(i < like_x ? term : Rule::Term{term.back()});
  }
  return term;
}

/// The operands are x and, where there are any, the weight and the bias. Those of the gradient are
/// x, the result's gradient and the weight.
struct Settings {
  double eps;
  bool centered;
  bool has_weight;
  bool has_bias;

  void describe(AttributeWriter& writer) const {
    writer.for_kernel("eps", eps);
    writer.for_kernel("centered", centered);
    writer.for_kernel("has_weight", has_weight);
    writer.for_kernel("has_bias", has_bias);
  }
};

/// The type in which the device's kernels take and give rows of `dtype`.
DType row_type(const Call& call) {
  const Kernels* run = kernels_of(call.device());
  return run ? run->operand_type(call.dtype()) : call.dtype();
}

/// A weight or a bias. One of another dtype than x is converted only where it must be.
Tensor affine(const Tensor& shard, DType rows) {
  return (is_half(rows) && is_floating(shard.dtype()) ? shard : shard.to(compute_type(rows)))
      .contiguous();
}

NormProblem problem_of(const Tensor& x, const Tensor& weight, DType rows, Settings settings) {
  return {x.to(rows).contiguous().reshape({-1, x.size(-1)}),
          weight.defined() ? affine(weight, rows) : weight, settings.eps, settings.centered};
}

DTensor row_mean(const DTensor& x) { return row_total(ReduceOp::avg, x, {x.ndim() - 1}); }

/// The rows before the weight and the bias, and the factor that has scaled each.
std::pair<DTensor, DTensor> normalized(const DTensor& x, const Settings& settings) {
  DTensor y = as_type(x, compute_type(x.dtype()));
  if (settings.centered) y = y - row_mean(y);
  const DTensor factor = rsqrt(row_mean(y * y) + settings.eps);
  return {y * factor, factor};
}

/// It gives the gradients of x and of the weight.
const BuiltIn<Settings> kNormBackward({
    .name = "norm_backward",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const Rule::Term term = describe_operands(rule, call, 2, true);
      return rule.result(term, call.dtypes[0]).result({term.back()}, compute_type(call.dtypes[0]));
    },
    .kernel = [](const Call& call, const Settings& settings) -> OpShards {
      const DType rows = row_type(call);
      const Tensor grad_x = Tensor::empty(call.shape(0), rows, call.device());
      const auto* run = kernels(grad_x);
      const Tensor grad_weight =
          run ? call.empty(1) : Tensor::zeros(call.shape(1), call.dtype(1), call.device());
      if (run) {
        run->fused().norm_backward(
            problem_of(call[0], settings.has_weight ? call[2] : Tensor(), rows, settings),
            call[1].to(rows).contiguous(), grad_x, grad_weight);
      }
      return {grad_x.to(call.dtype()), grad_weight};
    },
    .composition = [](const Tensors& x, const Settings& settings) -> Tensors {
      const auto [rows, factor] = normalized(x[0], settings);
      const DTensor g = as_type(x[1], rows.dtype());
      const DTensor weighted = settings.has_weight ? g * as_type(x[2], g.dtype()) : g;
      DTensor slope = weighted - rows * row_mean(weighted * rows);
      if (settings.centered) slope = slope - row_mean(weighted);
      return {as_type(slope * factor, x[0].dtype()),
              reduce(ReduceOp::sum, g * rows, all_dims(g.ndim() - 1), false, g.dtype())};
    },
});

const BuiltIn<Settings> kNorm({
    .name = "norm",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      return rule.result(describe_operands(rule, call, 1, false), call.dtypes[0]);
    },
    .kernel =
        [](const Call& call, const Settings& settings) {
          const DType rows = row_type(call);
          const Tensor out = Tensor::empty(call.shape(), rows, call.device());
          if (const auto* run = kernels(out)) {
            const Tensor bias =
                settings.has_bias ? affine(call[settings.has_weight ? 2 : 1], rows) : Tensor();
            run->fused().norm(
                problem_of(call[0], settings.has_weight ? call[1] : Tensor(), rows, settings), bias,
                out);
          }
          return out.to(call.dtype());
        },
    .gradient =
        [](const OpBackward& backward, const Settings& settings) {
          Tensors operands = {backward.operand(0), backward.grad()};
          if (settings.has_weight) operands.push_back(backward.operand(1));
          Gradients gradients = kNormBackward.apply(operands, settings);
          if (!settings.has_weight) gradients.pop_back();
          if (settings.has_bias) gradients.push_back(backward.grad());
          return gradients;
        },
    .uses = {{.operands = {0, 1}}},
    // Where the last dim is cut, only the statistics travel.
    .composition = [](const Tensors& x, const Settings& settings) -> Tensors {
      DTensor y = normalized(x[0], settings).first;
      if (settings.has_weight) y = y * x[1];
      return {as_type(settings.has_bias ? y + x.back() : y, x[0].dtype())};
    },
});

DTensor normalize(std::string_view op, const DTensor& x, const DTensor& weight, const DTensor& bias,
                  double eps, bool centered) {
  const Composition steps(op);
  require_floating(op, x);
  if (x.ndim() == 0) fail("{}: the tensor has no dim to normalise", op);
  Operands operands = {x};
  for (const DTensor* affine : {&weight, &bias}) {
    if (!affine->defined()) continue;
    operands.push_back(affine);
    if (affine->shape() != Shape{x.size(-1)}) {
      fail("{}: the {} has the shape {}, but the input's last dim is {}", op,
           affine == &weight ? "weight" : "bias", affine->shape(), x.size(-1));
    }
  }
  if (!(eps >= 0)) fail("{}: eps is {}; it must be 0 or more", op, eps);
  return kNorm(operands, {eps, centered, weight.defined(), bias.defined()});
}

}  // namespace

DTensor layer_norm(const DTensor& x, const DTensor& weight, const DTensor& bias,
                   const NormOptions& options) {
  return normalize("layer_norm", x, weight, bias, options.eps, true);
}

DTensor rms_norm(const DTensor& x, const DTensor& weight, const NormOptions& options) {
  return normalize("rms_norm", x, weight, {}, options.eps, false);
}

}  // namespace tessera
