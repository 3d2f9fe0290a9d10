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
#include "tessera/ops/softmax.h"
#include "tessera/ops/unary.h"
#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera {
namespace {

using namespace detail;

void refuse_batchmean(std::string_view op, Reduction reduction) {
  if (reduction == Reduction::batchmean)
    fail("{}: only kl_div takes batchmean; use mean or sum", op);
}

DTensor reduced(std::string_view op, const DTensor& losses, Reduction reduction) {
  refuse_batchmean(op, reduction);
  if (reduction == Reduction::none) return losses;
  return reduction == Reduction::mean ? mean(losses) : sum(losses);
}

DTensor floating_gap(std::string_view op, const DTensor& a, const DTensor& b) {
  broadcast_shapes(op, a.shape(), b.shape());
  const DTensor gap = a - b;
  require_floating(op, gap);
  return gap;
}

/// log(1 + exp(x)) without overflow, and with the right gradient at zero.
DTensor log_one_plus_exp(const DTensor& x) {
  const DTensor positive = x > 0;
  return where(positive, x, 0) + log1p(exp(where(positive, -x, x)));
}

bool holds_probabilities(const DTensor& logits, const DTensor& target) {
  return is_floating(target.dtype()) && logits.ndim() > 0 && target.shape() == logits.shape();
}

void check_class_indices(std::string_view op, const DTensor& logits, const DTensor& target,
                         int dim) {
  require_indices(op, target);
  Shape rows = logits.shape();
  if (!rows.empty()) rows.erase(dim);
  if (logits.ndim() == 0 || target.shape() != rows) {
    fail(
        "{}: logits of shape {} need a target of shape {}, not {}; the classes are dim "
        "{}, so flatten [batch, length] first",
        op, logits.shape(), rows, target.shape(), dim);
  }
}

void check_class_options(std::string_view op, const DTensor& logits,
                         const CrossEntropyOptions& options, int dim) {
  require_floating(op, logits);
  refuse_batchmean(op, options.reduction);
  if (options.weight.defined() && options.weight.shape() != Shape{logits.shape()[dim]}) {
    fail("{}: the weight has the shape {}, but there are {} classes", op, options.weight.shape(),
         logits.shape()[dim]);
  }
  if (options.weight.defined() && should_record({options.weight})) {
    fail("{}: the class weight gets no gradient; detach it", op);
  }
  if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
    fail("{}: label_smoothing is {}; it must be from 0 to 1", op, options.label_smoothing);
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

Shares shares_of(std::string_view op, const DTensor& logits, const DTensor& target,
                 const CrossEntropyOptions& options, int dim) {
  const NoGrad scope;
  const DType dtype = compute_type(logits.dtype());
  const int64_t classes = logits.shape()[dim];
  const DTensor labels = unsqueeze(with_nothing_pending(target), dim);
  Shares shares{.counted = labels != options.ignore_index};
  shares.index = where(shares.counted, labels, 0);
  if (labels.numel() > 0) check_range(op, shares.index, classes);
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

/// Reduces the `losses` of the rows, which keep the class dim.
DTensor over_counted_rows(const DTensor& losses, const Shares& shares,
                          const CrossEntropyOptions& options, int dim) {
  const DTensor counted = where(shares.counted, losses, 0);
  if (options.reduction == Reduction::none) return squeeze(counted, dim);
  if (options.reduction == Reduction::sum) return sum(counted);
  // Without weights it is a count of rows, so the total can stay pending as a mean does.
  const DTensor count = with_nothing_pending(sum(shares.weight));
  return map(options.weight.defined() ? kDiv : kShrinkingDiv, {sum(counted), count}, count.dtype());
}

DTensor cross_entropy_of_probabilities(const DTensor& logits, const DTensor& target,
                                       const CrossEntropyOptions& options, int dim) {
  check_class_options("cross_entropy", logits, options, dim);
  if (options.ignore_index >= 0) {
    fail(
        "cross_entropy: ignore_index is {}, but the target holds probabilities; zero the rows to "
        "ignore",
        options.ignore_index);
  }
  const DType dtype = promote_types(logits.dtype(), target.dtype());
  DTensor shares = as_type(target, compute_type(dtype));
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    shares = shares * (1 - smoothing) + smoothing / static_cast<double>(logits.shape()[dim]);
  }
  if (options.weight.defined()) shares = shares * along(options.weight, dim, logits.ndim());
  const DTensor losses = -sum(shares * log_softmax(widened(logits), dim), dim);
  return as_type(reduced("cross_entropy", losses, options.reduction), dtype);
}

}  // namespace

DTensor cross_entropy(const DTensor& logits, const DTensor& target,
                      const CrossEntropyOptions& options) {
  const Composition steps("cross_entropy");
  const int dim = options.dim         ? wrap_dim("cross_entropy", *options.dim, logits.ndim())
                  : logits.ndim() > 1 ? 1
                                      : 0;
  if (holds_probabilities(logits, target))
    return cross_entropy_of_probabilities(logits, target, options, dim);
  check_class_indices("cross_entropy", logits, target, dim);
  check_class_options("cross_entropy", logits, options, dim);
  const Shares shares = shares_of("cross_entropy", logits, target, options, dim);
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
  return as_type(over_counted_rows(losses, shares, options, dim), logits.dtype());
}

DTensor nll_loss(const DTensor& log_probabilities, const DTensor& target,
                 const NllLossOptions& options) {
  const Composition steps("nll_loss");
  const DTensor& x = log_probabilities;
  const int dim = x.ndim() > 1 ? 1 : 0;
  const CrossEntropyOptions same{options.weight, options.ignore_index, 0, options.reduction};
  check_class_indices("nll_loss", x, target, dim);
  check_class_options("nll_loss", x, same, dim);
  const Shares shares = shares_of("nll_loss", x, target, same, dim);
  const DTensor losses = shares.of_target * -widened(gather(x, dim, shares.index));
  return as_type(over_counted_rows(losses, shares, same, dim), x.dtype());
}

DTensor kl_div(const DTensor& log_probabilities, const DTensor& target,
               const KlDivOptions& options) {
  const Composition steps("kl_div");
  require_floating("kl_div", log_probabilities);
  require_floating("kl_div", target);
  broadcast_shapes("kl_div", log_probabilities.shape(), target.shape());
  const DTensor wanted = widened(with_nothing_pending(target));
  const DTensor logarithm = options.log_target ? wanted : log(where(wanted == 0, 1, wanted));
  const DTensor gap = logarithm - widened(log_probabilities);
  const DTensor losses = (options.log_target ? exp(wanted) : wanted) * gap;
  const int64_t batch = log_probabilities.ndim() > 0 ? log_probabilities.shape()[0] : 1;
  return as_type(options.reduction == Reduction::batchmean
                     ? sum(losses) / batch
                     : reduced("kl_div", losses, options.reduction),
                 result_type({log_probabilities, target}));
}

DTensor mse_loss(const DTensor& a, const DTensor& b, const LossOptions& options) {
  const Composition steps("mse_loss");
  const DTensor gap = floating_gap("mse_loss", a, b);
  return reduced("mse_loss", gap * gap, options.reduction);
}

DTensor l1_loss(const DTensor& a, const DTensor& b, const LossOptions& options) {
  const Composition steps("l1_loss");
  return reduced("l1_loss", abs(floating_gap("l1_loss", a, b)), options.reduction);
}

DTensor huber_loss(const DTensor& a, const DTensor& b, const HuberLossOptions& options) {
  const Composition steps("huber_loss");
  if (!(options.delta > 0)) fail("huber_loss: delta is {}; it must be above 0", options.delta);
  const DTensor rounded_gap = floating_gap("huber_loss", a, b);
  const DTensor gap = widened(with_nothing_pending(rounded_gap));
  const DTensor slope = clamp(gap, -options.delta, options.delta);
  return as_type(reduced("huber_loss", slope * (gap - 0.5 * slope), options.reduction),
                 rounded_gap.dtype());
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
  const DTensor losses = positive * log_one_plus_exp(-x) + (1 - wanted) * log_one_plus_exp(x);
  return as_type(reduced(kName, options.weight.defined() ? losses * options.weight : losses,
                         options.reduction),
                 logits.dtype());
}

}  // namespace tessera
