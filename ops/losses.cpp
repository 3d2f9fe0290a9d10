#include "tessera/ops/losses.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/exponentials.h"
#include "tessera/ops/detail/scattering.h"
#include "tessera/ops/in_place.h"
#include "tessera/ops/indexing.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/unary.h"
#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera {
namespace {

using namespace detail;

DTensor reduced(const DTensor& losses, Reduction reduction) {
  if (reduction == Reduction::none) return losses;
  return reduction == Reduction::mean ? mean(losses) : sum(losses);
}

/// log(1 + exp(x)) without overflow, and with the right gradient at zero.
DTensor softplus(const DTensor& x) {
  const DTensor positive = x > 0;
  return where(positive, x, 0) + log1p(exp(where(positive, -x, x)));
}

void check_cross_entropy(const DTensor& logits, const DTensor& target,
                         const CrossEntropyOptions& options, int dim) {
  require_floating("cross_entropy", logits);
  require_indices("cross_entropy", target);
  Shape rows = logits.shape();
  if (!rows.empty()) rows.erase(dim);
  if (logits.ndim() == 0 || target.shape() != rows) {
    fail(
        "cross_entropy: logits of shape {} need a target of shape {}, not {}; the classes are dim "
        "1, so flatten [batch, length] first",
        logits.shape(), rows, target.shape());
  }
  if (options.weight.defined() && options.weight.shape() != Shape{logits.shape()[dim]}) {
    fail("cross_entropy: the weight has the shape {}, but there are {} classes",
         options.weight.shape(), logits.shape()[dim]);
  }
  if (options.weight.defined() && should_record({options.weight})) {
    fail("cross_entropy: the class weight gets no gradient; detach it");
  }
  if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
    fail("cross_entropy: label_smoothing is {}; it must be from 0 to 1", options.label_smoothing);
  }
}

/// A row's loss is the sum over the classes of share * -log(softmax). The target has the share
/// `of_target`, and with smoothing every class has `of_class` more. All keep the class dim.
struct Shares {
  DTensor counted;
  DTensor index;
  DTensor weight;
  DTensor of_target;
  DTensor of_class;
};

Shares shares_of(const DTensor& logits, const DTensor& target, const CrossEntropyOptions& options,
                 int dim) {
  const NoGrad scope;
  const DType dtype = compute_type(logits.dtype());
  const int64_t classes = logits.shape()[dim];
  const DTensor labels = unsqueeze(with_nothing_pending(target), dim);
  Shares shares{.counted = labels != options.ignore_index};
  shares.index = where(shares.counted, labels, 0);
  if (labels.numel() > 0) check_range("cross_entropy", shares.index, classes);
  shares.weight = to(shares.counted, dtype);
  const DTensor by_class = options.weight.defined()
                               ? as_type(options.weight, dtype)
                               : expand(to(scalar_tensor(1, logits.mesh()), dtype), {classes});
  if (options.weight.defined()) {
    const DTensor looked_up = squeeze(embedding(shares.index, unsqueeze(by_class, 1)), -1);
    shares.weight = with_nothing_pending(where(shares.counted, looked_up, 0));
  }
  shares.of_target = shares.weight * (1 - options.label_smoothing);
  if (options.label_smoothing > 0) {
    shares.of_class = along(by_class * (options.label_smoothing / static_cast<double>(classes)),
                            dim, logits.ndim());
  }
  return shares;
}

/// exp(logits - normalizer) * scale, less `of_target` at `index`. The operands come in that order.
Tensors compose_backward(const Tensors& x, const Along& a) {
  DTensor grad = scaled_exp_difference(x[0], x[1], x[2], x[2].dtype());
  grad -= scatter_into_zeros(like(grad, a.dim), a.dim, x[4], x[3]);
  return {as_type(grad, x[0].dtype())};
}

/// For classes in the last dim.
const BuiltIn<Along> kCrossEntropyBackward({
    .name = "cross_entropy_backward",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const Rule::Term term = rule.free(call.shapes[0]);
      for (const Shape& shape : call.shapes) rule.operand(rule.broadcast(term, shape));
      return rule.result(term, call.dtypes[0]);
    },
    .kernel =
        [](const Call& call, const Along& a) {
          Tensor out = call.empty();
          if (const auto* run = kernels(out)) {
            const int64_t classes = call.signature().shapes[0][a.dim];
            run->fused().cross_entropy_backward(
                {as_rows(call[0]), call[1].contiguous(), call[2].contiguous(), call[3].contiguous(),
                 local::locate("cross_entropy", call[4], call.indices(a.dim), classes)},
                as_rows(out));
          }
          return out;
        },
    .composition = compose_backward,
});

/// From the logits, each row's largest and its target: -log(softmax) at the target, and the
/// logarithm of the sum of exp(logits - largest). It makes nothing of the logits' size but their
/// gradient.
const BuiltIn<Along> kTargetLoss({
    .name = "cross_entropy",
    .gradient = [](const OpBackward& backward, const Along& a) -> Gradients {
      const DTensor logits = backward.operand(0);
      const DTensor& of_target = backward.grad(0);
      const Tensors operands = {logits, backward.operand(1) + backward.result(1),
                                backward.has_grad(1) ? of_target + backward.grad(1) : of_target,
                                of_target, backward.operand(2)};
      const bool fuses = a.dim == logits.ndim() - 1 && logits.shape()[a.dim] > 1;
      return {
          fuses ? kCrossEntropyBackward(operands, a) : compose_backward(operands, a)[0], {}, {}};
    },
    .uses = {{.operands = {0, 1, 2}, .results = {1}}},
    .composition = [](const Tensors& x, const Along& a) -> Tensors {
      const DTensor log_total = log(sum_exponentials(x[0], x[1], {a.dim}));
      const DTensor picked = with_nothing_pending(gather(x[0], a.dim, x[2]));
      return {log_total - (picked - x[1]), log_total};
    },
});

}  // namespace

DTensor cross_entropy(const DTensor& logits, const DTensor& target,
                      const CrossEntropyOptions& options) {
  const Composition steps("cross_entropy");
  const int dim = logits.ndim() > 1 ? 1 : 0;
  check_cross_entropy(logits, target, options, dim);
  const Shares shares = shares_of(logits, target, options, dim);
  // With smoothing their gradient has two parts, which must meet before they are rounded.
  const DTensor x =
      shares.of_class.defined() ? as_type(logits, compute_type(logits.dtype())) : logits;
  // The loss is the same for any shift, which so counts as a constant.
  const DTensor shift = row_maxima(x, {dim});
  const Tensors parts = kTargetLoss.apply({x, shift, shares.index}, {dim});
  DTensor losses = shares.of_target * parts[0];
  if (shares.of_class.defined()) {
    losses = losses + sum(shares.of_class * (parts[1] - (x - shift)), dim, {.keepdim = true});
  }
  losses = where(shares.counted, losses, 0);
  if (options.reduction == Reduction::none) return as_type(squeeze(losses, dim), logits.dtype());
  if (options.reduction == Reduction::sum) return as_type(sum(losses), logits.dtype());
  // Without weights it is a count of rows, so the total can stay pending as a mean does.
  const DTensor count = with_nothing_pending(sum(shares.weight));
  return as_type(
      map(options.weight.defined() ? kDiv : kShrinkingDiv, {sum(losses), count}, count.dtype()),
      logits.dtype());
}

DTensor mse_loss(const DTensor& a, const DTensor& b, const LossOptions& options) {
  const Composition steps("mse_loss");
  broadcast_shapes("mse_loss", a.shape(), b.shape());
  const DTensor gap = a - b;
  require_floating("mse_loss", gap);
  return reduced(gap * gap, options.reduction);
}

DTensor binary_cross_entropy_with_logits(const DTensor& logits, const DTensor& target,
                                         const BinaryCrossEntropyOptions& options) {
  constexpr std::string_view kName = "binary_cross_entropy_with_logits";
  const Composition steps(kName);
  require_floating(kName, logits);
  if (target.shape() != logits.shape()) {
    fail("{}: the logits have the shape {}, but the target {}", kName, logits.shape(),
         target.shape());
  }
  for (const DTensor& weight : {options.weight, options.pos_weight}) {
    if (weight.defined() &&
        broadcast_shapes(kName, logits.shape(), weight.shape()) != logits.shape()) {
      fail("{}: a weight of shape {} does not broadcast to the logits, {}", kName, weight.shape(),
           logits.shape());
    }
  }
  const DTensor x = as_type(logits, compute_type(logits.dtype()));
  const DTensor wanted = as_type(target, x.dtype());
  const DTensor positive = options.pos_weight.defined() ? wanted * options.pos_weight : wanted;
  const DTensor losses = positive * softplus(-x) + (1 - wanted) * softplus(x);
  return as_type(
      reduced(options.weight.defined() ? losses * options.weight : losses, options.reduction),
      logits.dtype());
}

}  // namespace tessera
