#include "tessera/nn/row_wise_adagrad.h"

#include <cmath>

#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/row_gradient.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/ops.h"

namespace tessera::nn {

using namespace detail;

namespace {

void check_adagrad(const RowWiseAdagradOptions& options) {
  const auto [lr, eps, initial] = options;
  if (!std::isfinite(lr + eps + initial) || lr < 0 || static_cast<float>(eps) <= 0 || initial < 0) {
    fail(
        "RowWiseAdagrad: lr {} and initial_accumulator_value {} must be finite and 0 or more, and "
        "eps {} above 0",
        lr, initial, eps);
  }
}

/// The mean of each row, in a shape that broadcasts to `x`. In a vector each element is a row.
DTensor row_means(const DTensor& x) {
  return x.ndim() < 2 ? x : mean(x, all_dims(x.ndim()).slice(1, x.ndim()), {.keepdim = true});
}

}  // namespace

RowWiseAdagrad::RowWiseAdagrad(const std::vector<DTensor>& parameters,
                               const RowWiseAdagradOptions& options)
    : Optimizer("RowWiseAdagrad") {
  add_group(parameters, options);
}

void RowWiseAdagrad::add_group(const std::vector<DTensor>& parameters,
                               const RowWiseAdagradOptions& options) {
  check_adagrad(options);
  add_parameters(parameters, [initial = options.initial_accumulator_value](const DTensor& value) {
    const DTensor rows = value.ndim() < 2 ? value : along(like(value, 0), 0, value.ndim());
    return std::vector{full_like(rows, initial, {.dtype = value.dtype()})};
  });
  groups_.push_back(options);
}

void RowWiseAdagrad::check_options() const { std::ranges::for_each(groups_, check_adagrad); }

DTensor RowWiseAdagrad::update_parameter(const ParameterStep& step) {
  const RowWiseAdagradOptions& own = groups_[step.group];
  DTensor& squares = step.state[0];
  squares = squares + row_means(square(step.grad));
  return step.value - step.grad * (own.lr * step.lr_factor / (sqrt(squares) + own.eps));
}

// The rows that a rank has reached are a small table of their own, on the ranks that cut its width.
bool RowWiseAdagrad::update_sparse_rows(Slot& slot, double lr_factor) {
  const local::SparseRows* rows = rows_of_gradient(slot.parameter);
  if (rows == nullptr) return false;
  const DeviceMesh& mesh = slot.parameter.mesh();
  const DimLayout count(rows->positions.numel());
  const Tensor at = rows->positions.reshape({count.extent(), 1});
  const auto reached = [&](const DTensor& x, const Tensor& shard) {
    return wrap(shard.to(rows->values.dtype()), mesh, with_dim(x.layout(), 0, count, {}));
  };
  const auto read = [&](const DTensor& x) {
    return reached(x, local::gather(state_of(x).shard, 0, at));
  };
  const auto write = [&](DTensor& x, const DTensor& values) {
    note_write(state_of(x));
    local::scatter(state_of(x).shard, 0, at,
                   shard_in("RowWiseAdagrad", values, with_dim(x.layout(), 0, count, {})));
  };
  std::vector<DTensor> state = {read(slot.moments[0])};
  const DTensor next =
      update_parameter({read(slot.parameter), reached(slot.parameter, rows->values), state,
                        slot.steps + 1, slot.group, lr_factor});
  write(slot.moments[0], state[0]);
  write(slot.parameter, next);
  return true;
}

}  // namespace tessera::nn
