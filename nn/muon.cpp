#include "tessera/nn/muon.h"

#include <algorithm>
#include <cmath>

#include "tessera/base/detail/format.h"
#include "tessera/ops/ops.h"

namespace tessera::nn {
namespace {

void check(const MuonOptions& options) {
  for (const double value : {options.lr, options.weight_decay, options.momentum, options.eps}) {
    if (std::isfinite(value) && value >= 0) continue;
    detail::fail(
        "Muon: lr {}, weight_decay {}, momentum {} and eps {} must be finite and 0 or more",
        options.lr, options.weight_decay, options.momentum, options.eps);
  }
  if (options.ns_steps < 0 || options.ns_steps >= 100 ||
      !std::ranges::all_of(options.ns_coefficients, [](double x) { return std::isfinite(x); })) {
    detail::fail("Muon: ns_steps {} must be from 0 to 99, and ns_coefficients ({}) finite",
                 options.ns_steps, detail::join(options.ns_coefficients));
  }
}

/// beta * c + alpha * a @ b, rounded to bfloat16 only once, as torch.addmm does it.
DTensor addmm(const DTensor& c, const DTensor& a, const DTensor& b, double beta, double alpha) {
  const auto wide = [](const DTensor& x) { return to(x, DType::float32); };
  return to(beta * wide(c) + alpha * matmul(wide(a), wide(b)), DType::bfloat16);
}

/// Brings the singular values near 1 by the Newton-Schulz iteration. That magnifies rounding, so
/// it runs on the whole matrix, where no sum is split between ranks and every mesh rounds alike.
DTensor orthogonalize(const DTensor& update, const MuonOptions& options) {
  const bool is_tall = update.size(0) > update.size(1);
  const DeviceMesh& mesh = update.mesh();
  DTensor x = to(update, DType::bfloat16)
                  .redistribute(mesh, Layout::replicated(update.shape(), mesh.shape()));
  if (is_tall) x = transpose(x, 0, 1);
  x = x / clamp(vector_norm(x), {.min = options.eps});
  const auto [a, b, c] = options.ns_coefficients;
  for (int i = 0; i < options.ns_steps; ++i) {
    const DTensor gram = matmul(x, transpose(x, 0, 1));
    x = addmm(x, addmm(gram, gram, gram, b, c), x, a, 1);
  }
  return is_tall ? transpose(x, 0, 1) : x;
}

double lr_adjustment(const Shape& shape, MuonOptions::AdjustLr kind) {
  const auto rows = static_cast<double>(shape[0]);
  const auto columns = static_cast<double>(std::max<int64_t>(shape[1], 1));
  return kind == MuonOptions::AdjustLr::original ? std::sqrt(std::max(1.0, rows / columns))
                                                 : 0.2 * std::sqrt(std::max(rows, columns));
}

}  // namespace

Muon::Muon(const std::vector<DTensor>& parameters, const MuonOptions& options) : Optimizer("Muon") {
  add_group(parameters, options);
}

void Muon::add_group(const std::vector<DTensor>& parameters, const MuonOptions& options) {
  check(options);
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].ndim() == 2) continue;
    detail::fail(
        "Muon: parameter {} has the shape {}, and is no matrix; give it to another optimizer, such "
        "as AdamW",
        i, parameters[i].shape());
  }
  add_parameters(parameters, [](const DTensor& value) { return std::vector{zeros_like(value)}; });
  groups_.push_back(options);
}

void Muon::check_options() const { std::ranges::for_each(groups_, check); }

DTensor Muon::update_parameter(const ParameterStep& step) {
  const MuonOptions& own = groups_[step.group];
  DTensor& average = step.state[0];
  average = lerp(average, step.grad, 1 - own.momentum);
  const DTensor whole =
      orthogonalize(own.nesterov ? lerp(step.grad, average, own.momentum) : average, own);
  const DTensor direction =
      to(whole.redistribute(step.value.mesh(), step.value.layout()), step.value.dtype());
  const double lr = own.lr * step.lr_factor;
  return step.value * (1 - lr * own.weight_decay) -
         direction * (lr * lr_adjustment(step.value.shape(), own.adjust_lr_fn));
}

}  // namespace tessera::nn
