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
  const DType dtype = compute_type(logits.dtype());
  const int64_t classes = logits.shape()[dim];
  const DTensor labels = unsqueeze(with_nothing_pending(target), dim);
  Shares shares{.counted = labels != options.ignore_index};
  shares.index = where(shares.counted, labels, 0);
  if (labels.numel() > 0) local::locate("cross_entropy", state_of(shares.index).shard, {}, classes);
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

/// The logits come first, then operands with an element for each row.
const Op kCrossEntropyBackward("cross_entropy_backward", [](const Signature& call) {
  Rule rule;
  const Rule::Term term = rule.free(call.shapes[0]);
  for (const Shape& shape : call.shapes) rule.operand(rule.broadcast(term, shape));
  return rule.result(term, call.dtypes[0]);
});

/// softmax(logits) * scale, less `of_target` at `index`. If more is to be added, it `stays_wide`.
DTensor by_logits(const DTensor& logits, int dim, const DTensor& normalizer, const DTensor& scale,
                  const DTensor& index, const DTensor& of_target, bool stays_wide) {
  if (dim != logits.ndim() - 1 || logits.shape()[dim] <= 1) {
    DTensor grad = scaled_exp_difference(logits, normalizer, scale, scale.dtype());
    return grad -= scatter_into_zeros(like_dim(grad, dim), dim, index, of_target);
  }
  const DTensor x = stays_wide ? as_type(logits, scale.dtype()) : logits;
  const Call call(kCrossEntropyBackward, {x, normalizer, scale, of_target, index});
  Tensor out = call.empty();
  if (const auto* run = kernels(out)) {
    run->fused().cross_entropy_backward(
        {as_rows(call[0]), call[1].contiguous(), call[2].contiguous(), call[3].contiguous(),
         local::locate("cross_entropy", call[4], call.indices(dim), x.shape()[dim])},
        as_rows(out));
  }
  return call.wrap(std::move(out));
}

}  // namespace

DTensor cross_entropy(const DTensor& logits, const DTensor& target,
                      const CrossEntropyOptions& options) {
  const Composition steps("cross_entropy");
  const int dim = logits.ndim() > 1 ? 1 : 0;
  check_cross_entropy(logits, target, options, dim);
  const Reduction reduction = options.reduction;
  Shares shares;
  DTensor normalizer;
  DTensor count;
  DTensor y = unrecorded([&] {
    shares = shares_of(logits, target, options, dim);
    const Exponentials parts = exponentials(logits, {dim});
    const DTensor log_total = log(parts.total);
    normalizer = parts.shift + log_total;
    const DTensor picked = with_nothing_pending(gather(logits, dim, shares.index));
    DTensor losses = shares.of_target * (log_total - (picked - parts.shift));
    if (shares.of_class.defined()) {
      losses = losses +
               sum(shares.of_class * (log_total - (logits - parts.shift)), dim, {.keepdim = true});
    }
    losses = where(shares.counted, losses, 0);
    if (reduction == Reduction::mean) count = with_nothing_pending(sum(shares.weight));
    const DTensor total = reduction == Reduction::none ? squeeze(losses, dim) : sum(losses);
    if (!count.defined()) return as_type(total, logits.dtype());
    // Without weights it is a count of rows, so the total can stay pending as a mean does.
    return as_type(
        map(options.weight.defined() ? kDiv : kShrinkingDiv, {total, count}, total.dtype()),
        logits.dtype());
  });
  if (should_record({logits})) {
    record("cross_entropy", {y}, {logits}, [=, in = SavedTensor(logits)](const Backward& backward) {
      DTensor g = as_type(backward.grad(), normalizer.dtype());
      if (reduction == Reduction::none) g = unsqueeze(g, dim);
      g = where(shares.counted, count.defined() ? g / count : g, 0);
      const DTensor all_shares = shares.of_class.defined()
                                     ? shares.of_target + with_nothing_pending(sum(shares.of_class))
                                     : shares.of_target;
      DTensor grad = by_logits(in.get(), dim, normalizer, g * all_shares, shares.index,
                               g * shares.of_target, shares.of_class.defined());
      if (shares.of_class.defined()) grad -= g * shares.of_class;
      return Gradients{grad};
    });
  }
  return y;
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
